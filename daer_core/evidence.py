"""What models and methods are shown. Only a `Lesson` holds gold seeds and labels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from daer_core.data.dataset import UNLABELED_COLUMNS, JsonObject
from daer_core.data.frames import is_in
from daer_core.data.photos import open_photo
from daer_core.evaluation.metrics import Floats
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.lazy_tensors import LazyTensor, LazyTensors

# Bounds on a batch of questions: in questions times seeds, and in bytes of their response.
_BATCH_ELEMENTS, _BATCH_BYTES = 2**19, 2**26


def column(frame: pd.DataFrame, names: str | list[str]) -> Tensor:
    """Return the columns `names` of `frame` on the current device, with floats as float32."""
    values = torch.tensor(frame[names].to_numpy().copy(), device=get_current_device())
    return values.float() if values.is_floating_point() else values


@dataclass(frozen=True)
class Evidence:
    """Questions, and all that is known of them without asking anyone.

    Attributes:
        questions: A row for each question. Its `view` is its crop's row in `features`.
        features: Cached encodings, with a row for each crop.
        metadata: The data set's `Dataset.metadata`.
        response: The task model's outputs, as [questions, candidate seeds, ...]. A stored entry
            is read whole on first use, which `map_seeds` and `gather_response` avoid.
        root: The directory that the questions' `path`s are relative to.
    """

    questions: pd.DataFrame
    features: Tensors
    metadata: JsonObject = field(default_factory=dict)
    response: Mapping[str, Tensor] = field(default_factory=dict)
    root: Path = Path()
    # Opens a photo by its question's id, once `anonymize_photos` has removed the paths.
    _photo_loader: Callable[[str], Image.Image] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.questions)

    @property
    def seed_count(self) -> int:
        """The number of candidate seeds for each question."""
        return self.lazy_response.entries["prediction"].template.shape[1]

    @property
    def lazy_response(self) -> LazyTensors:
        return LazyTensors.wrap(self.response)

    def gather_response(self, name: str, seeds: pd.DataFrame) -> Tensor:
        """Return the response's entry `name` at each of `seeds`."""
        return self.lazy_response.entries[name].gather(self.rows_of(seeds), column(seeds, "seed"))

    def split_rows(self) -> list[range]:
        """Return consecutive ranges of rows, whose responses each take a bounded memory."""
        row_bytes = sum(values.row_bytes for values in self.lazy_response.entries.values())
        step = max(1, min(_BATCH_ELEMENTS // self.seed_count, _BATCH_BYTES // row_bytes))
        return [range(len(self))[start : start + step] for start in range(0, len(self), step)]

    def map_seeds(
        self, seeds: pd.DataFrame, compute: Callable[["Evidence", Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return a number for each of `seeds`, with a bounded batch of questions in memory.

        `compute` takes a batch, the rows in it that some seeds answer, and those seeds' indices.
        """
        rows, columns = self.rows_of(seeds), column(seeds, "seed")
        results = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
        for batch in self.split_rows():
            if (in_batch := (rows >= batch.start) & (rows < batch.stop)).any():
                cells = rows[in_batch] - batch.start, columns[in_batch]
                results[in_batch] = compute(self.take(batch), *cells).double()
        return results

    def photo(self, row: int) -> Image.Image:
        """Open the photo of the question at `row`, upright and in RGB."""
        if self._photo_loader:
            return self._photo_loader(self.questions["question"].iloc[row])
        return open_photo(self.root / self.questions["path"].iloc[row])

    def take(self, keep: ArrayLike) -> "Evidence":
        """The questions that a mask or a list of rows picks."""
        rows = _list_rows(keep, len(self))
        questions = self.questions.iloc[rows.numpy()].reset_index(drop=True)
        return replace(self, questions=questions, response=self.lazy_response.take(rows))

    def drop_labels(self) -> "Evidence":
        """Remove gold seeds and labels. This is what a task's own models predict from."""
        return replace(self, questions=self.questions.filter(UNLABELED_COLUMNS))

    def anonymize_photos(self) -> "Evidence":
        """Also remove paths and photo ids, which may name the class. This is what methods score.

        A photo's id becomes that of its first question, so photos can still be grouped.
        """
        if self._photo_loader:
            return self
        root, paths = self.root, self.questions.set_index("question")["path"]
        questions = self.drop_labels().questions.drop(columns="path")
        questions["photo"] = questions.groupby("photo")["question"].transform("first")
        return replace(
            self,
            questions=questions,
            root=Path(),
            _photo_loader=lambda question: open_photo(root / paths[question]),
        )

    def rows_of(self, seeds: pd.DataFrame) -> Tensor:
        """Return the row of each seed's question."""
        rows = pd.Index(self.questions["question"]).get_indexer(pd.Index(seeds["question"]))
        if (rows < 0).any():
            raise KeyError("a seed answers none of these questions")
        return torch.tensor(rows, device=get_current_device())


@dataclass(frozen=True)
class Lesson:
    """Questions with their gold and labels, the loss under every seed, and the seeds given."""

    evidence: Evidence
    losses: Tensor | LazyTensor
    seeds: pd.DataFrame

    @property
    def questions(self) -> pd.DataFrame:
        return self.evidence.questions

    @property
    def loss(self) -> Tensor:
        """The `losses` as [questions, seeds], read whole."""
        return LazyTensor.wrap(self.losses).tensor

    def take(self, keep: ArrayLike) -> "Lesson":
        """The questions that a mask or a list of rows picks, with their seeds."""
        evidence = self.evidence.take(keep)
        losses = LazyTensor.wrap(self.losses).take(_list_rows(keep, len(self.evidence)))
        seeds = self.seeds[is_in(self.seeds["question"], evidence.questions["question"])]
        return Lesson(evidence, losses, seeds)

    def split_batches(self) -> Iterator["Lesson"]:
        """Yield the lesson of each of the evidence's `split_rows`."""
        return map(self.take, self.evidence.split_rows())

    def compute_additional_errors(self, loss: Tensor | None = None) -> Tensor:
        """Equation 1 for every question and seed, by the task's loss or by another."""
        loss = self.loss if loss is None else loss
        gold = column(self.questions, "gold").to(loss.device)
        return (loss - loss[torch.arange(len(gold)), gold, None]).clamp_(min=0)

    def get_seed_errors(self) -> Floats:
        """The additional error of each given seed: as measured there, or else looked up."""
        if "additional_error" in self.seeds:
            return self.seeds["additional_error"].to_numpy(float)
        rows, seeds = self.evidence.rows_of(self.seeds), column(self.seeds, "seed")
        columns = torch.cat([seeds, column(self.questions, "gold")[rows]])
        given, gold = LazyTensor.wrap(self.losses).gather(rows.repeat(2), columns).view(2, -1)
        return torch.sub(given, gold).clamp_(min=0).double().cpu().numpy()


def _list_rows(keep: ArrayLike, count: int) -> Tensor:
    return torch.from_numpy(np.arange(count)[np.asarray(keep)])
