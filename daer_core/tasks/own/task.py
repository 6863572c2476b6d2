"""`OwnTask`: the task whose seeds, outputs and labels are vectors, with a CSV study."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from daer_core.data.dataset import STUDY, Dataset, JsonObject, compute_question_ids
from daer_core.data.photos import BOX_COLUMNS, WHOLE_PHOTO
from daer_core.data.sources import Source
from daer_core.errors import DaerError
from daer_core.evidence import Evidence, Lesson, column
from daer_core.formats.tables import read_numbers, read_table, require_columns
from daer_core.nn.devices import Tensors
from daer_core.nn.training import fork_rng
from daer_core.progress import track
from daer_core.seeds.vector import (
    MAX_SEEDS_PER_QUESTION,
    TOO_MANY_SEEDS,
    UNLISTED_SEED,
    VectorSpace,
)
from daer_core.task.answers import StudySeeds
from daer_core.task.base import Response, Task
from daer_core.task.info import TaskInfo
from daer_core.task.method import Seeds
from daer_core.task.model import TaskModel, validate_baselines, validate_tensor
from daer_core.tasks.own.spec import OwnParams

STUDY_FILE = "study.csv"


class OwnTask(Task[OwnParams]):
    """Subclass this once in a Python file, and name the file in params.yaml.

    A seed, an output and a truth are each a vector of numbers, in a tensor's last dimension.
    """

    title = "Your task"
    unit = "units of loss"
    seed_names: Sequence[str]
    output_names: Sequence[str]
    max_loss: float
    # Every possible seed, if they can be listed. If not, write `sample`.
    seeds: Sequence[Sequence[float]] | None = None

    def encode(self, photo: Path) -> Any:
        """The task model's work that does not depend on the seed. It runs once for each photo."""
        return photo

    def respond(self, encoding: Any, seeds: Tensor) -> ArrayLike:
        """The task model's output for each seed: [seeds, outputs]."""
        return np.stack([np.asarray(self.forward(encoding, seed)).ravel() for seed in seeds])

    def forward(self, photo: Any, seed: Tensor) -> ArrayLike:
        """In place of `encode` and `respond`, for a model that cannot be cut in two."""
        raise NotImplementedError("write `respond`, or else `forward`")

    def sample(self, encoding: Any, count: int) -> ArrayLike:
        """Seeds that could be given, drawn without gold: [count, seed]. daer seeds torch."""
        raise NotImplementedError("list the `seeds`, or else write `sample`")

    @abstractmethod
    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """From 0 to `max_loss`. The arguments broadcast; `truth` has an output's form."""

    @abstractmethod
    def is_correct(self, seeds: Tensor, gold: Tensor, errors: Tensor) -> Tensor:
        """The rule for a correct seed, given gold and its additional error. They broadcast."""

    def rejector_inputs(self, encoding: Any, seeds: Tensor, outputs: Tensor) -> ArrayLike:
        """What the rejector reads of each seed: [seeds, inputs]."""
        return torch.cat([seeds, outputs], dim=1)

    def rejector(self, inputs: int, outputs: int) -> nn.Module | None:
        """The rejector's network. None gives a small perceptron."""
        return None

    def baselines(self, encoding: Any, seeds: Tensor, outputs: Tensor) -> Mapping[str, ArrayLike]:
        """Scores that need no training, by name: a number for each seed."""
        return {}

    # The `Task` contract, in terms of the members above.

    @cached_property
    def info(self) -> TaskInfo:  # type: ignore[override]
        self._check_attributes()
        return TaskInfo(str(self.title), str(self.unit), self.max_loss)

    @cached_property
    def seed_space(self) -> VectorSpace:  # type: ignore[override]
        self._check_attributes()
        return VectorSpace(self.seed_names, self.seeds, self.task_params.samples)

    @cached_property
    def label_columns(self) -> list[str]:  # type: ignore[override]
        return [f"truth_{name}" for name in self.output_names]

    def load_dataset(self, source: Source) -> Dataset:
        rows, space = _read_study(self, source), self.seed_space
        # Gold gets a column of its own in the losses, after all that a method may see.
        gold = space.candidate_count if space.is_listed else rows["seed"].max() + 1
        questions = rows.drop(columns=[*space.seed_columns, "seed"]).drop_duplicates("question")
        metadata = {"candidates": space.candidate_count}
        return Dataset(questions.assign(gold=gold), {"seeds": len(rows)}, metadata)

    def load_study_seeds(self, crowd: Source, questions: pd.DataFrame, root: Path) -> StudySeeds:
        seeds = _read_study(self, crowd)[["question", *self.seed_space.seed_columns, "seed"]]
        return StudySeeds(seeds.assign(paired=True, seeder=0).reset_index(drop=True))

    def extract_features(self, views: pd.DataFrame, root: Path) -> Tensors:
        """Cache nothing: `encode` may return any object."""
        return {}

    def load_model(self, weights: Tensors) -> TaskModel:
        return _VectorModel(self)

    def compute_loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return self.loss(predictions, labels)

    def compute_response(self, model: TaskModel, evidence: Evidence, seeds: Seeds) -> Response:
        assert isinstance(model, _VectorModel)
        return model.respond_to_answers(evidence, seeds)

    def describe_predictions(self, predictions: Tensor, metadata: JsonObject) -> pd.DataFrame:
        return pd.DataFrame(predictions.double().numpy(), columns=list(self.output_names))

    def find_incorrect_seeds(self, lesson: Lesson) -> Tensor:
        gold = column(lesson.questions, self.seed_space.gold_columns)[:, None]
        errors = lesson.compute_additional_errors()[:, :-1]
        seeds = lesson.evidence.response["seed"]
        is_correct = torch.as_tensor(self.is_correct(seeds.cpu(), gold.cpu(), errors.cpu()))
        return is_correct.logical_not().expand_as(errors).to(errors.device)

    def create_rejector_network(self, input_count: int, output_count: int) -> nn.Module | None:
        return self.rejector(input_count, output_count)

    def _check_attributes(self) -> None:
        expected = {"seed_names": "a list of names", "output_names": "a list of names"}
        for name, description in (expected | {"max_loss": "a number above 0"}).items():
            value = getattr(self, name, None)
            if not value or isinstance(value, str):
                raise DaerError(f"{type(self).__name__} must set `{name}` to {description}")


@dataclass(frozen=True)
class _VectorModel(TaskModel):
    """Calls a user's methods on copies of its tensors, and validates what they return."""

    task: OwnTask

    @torch.no_grad()
    def respond(self, evidence: Evidence, candidates: Tensor) -> Tensors:
        paths = evidence.questions["path"]
        encodings = (self.task.encode(evidence.root / path) for path in paths)
        return _stack_rows([self._predict(encoding, candidates) for encoding in encodings])

    @torch.no_grad()
    def respond_to_answers(self, evidence: Evidence, answers: Seeds) -> Response:
        """Respond to the listed seeds, or else to sampled seeds and the `answers`.

        The losses have a last column for the gold seed, and are NaN where there is no gold.
        """
        space = self.task.seed_space
        values = answers[list(space.seed_columns)].to_numpy(np.float32)
        answer_rows = answers.groupby("question").indices
        max_answer_count = max(map(len, answer_rows.values()), default=0)
        rows, losses = [], []
        for question in track(evidence.questions.to_dict("records"), "responses"):
            with fork_rng("response", question["question"]):
                encoding = self.task.encode(evidence.root / question["path"])
                seeds = space.candidates
                if not space.is_listed:
                    given = torch.from_numpy(
                        values[answer_rows.get(question["question"], slice(0))]
                    )
                    samples = self._sample_seeds(encoding, space.candidate_count)
                    # More samples fill the columns that other questions' answers take.
                    padding = self._sample_seeds(encoding, max_answer_count - len(given))
                    seeds = torch.cat([samples, given, padding])
                rows.append(self._predict(encoding, seeds))
                losses.append(self._compute_losses(encoding, rows[-1]["prediction"], question))
        loss = torch.stack(losses)
        return Response(_stack_rows(rows), loss, loss[:, -1])

    def _predict(self, encoding: Any, seeds: Tensor) -> Tensors:
        outputs = self._compute_outputs(encoding, seeds)
        inputs = self.task.rejector_inputs(_copy_tensor(encoding), seeds.clone(), outputs.clone())
        return {
            "seed": seeds,
            "prediction": outputs,
            "inputs": self._validate_output(inputs, (len(seeds), -1), "rejector_inputs"),
            **validate_baselines(self.task.baselines(encoding, seeds, outputs), len(seeds)),
        }

    def _compute_losses(
        self, encoding: Any, outputs: Tensor, question: Mapping[Any, Any]
    ) -> Tensor:
        gold, truth = (
            torch.tensor([[question.get(name, np.nan) for name in columns]])
            for columns in (self.task.seed_space.gold_columns, self.task.label_columns)
        )
        if gold.isnan().any():
            return torch.full((len(outputs) + 1,), torch.nan)
        outputs = torch.cat([outputs, self._compute_outputs(encoding, gold)])
        return self.task.validate_loss(self.task.loss(outputs, truth), (len(outputs),), "loss")

    def _sample_seeds(self, encoding: Any, count: int) -> Tensor:
        shape = (count, len(self.task.seed_names))
        if not count:
            return torch.empty(shape)
        return self._validate_output(
            self.task.sample(_copy_tensor(encoding), count), shape, "sample"
        )

    def _compute_outputs(self, encoding: Any, seeds: Tensor) -> Tensor:
        outputs = self.task.respond(_copy_tensor(encoding), seeds.clone())
        return self._validate_output(outputs, (len(seeds), len(self.task.output_names)), "respond")

    def _validate_output(
        self, values: ArrayLike, shape: tuple[int, ...], method_name: str
    ) -> Tensor:
        return validate_tensor(values, shape, f"{type(self.task).__name__}.{method_name}")


def _copy_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _stack_rows(rows: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _read_study(task: OwnTask, source: Source) -> pd.DataFrame:
    """Return a row for each seed of study.csv, with its question's columns."""
    space = task.seed_space
    given, known = space.seed_columns, [*space.gold_columns, *task.label_columns]
    table = read_table(source.root / STUDY_FILE, require_columns("photo", *given, *known))
    if table.cells.empty:
        raise DaerError(f"{table.path}: the table has no seeds")
    rows = read_numbers(table, *given, *known)
    rows["photo"] = rows["path"] = table["photo"].str.replace("\\", "/").str.removeprefix("./")
    table.raise_for_invalid_rows(
        ~rows["path"].isin(source.digests), "photo", f"is not in {source.root}"
    )
    rows[BOX_COLUMNS] = WHOLE_PHOTO
    rows = rows.assign(kind=0, split=STUDY, **{"class": table["class"].replace("", "all")})
    rows["question"] = compute_question_ids(rows)
    by_question = rows.groupby("question")
    differs = (rows[known] != by_question[known].transform("first")).any(axis=1)
    table.raise_for_invalid_rows(
        differs, "photo", "has another gold seed or truth in an earlier row"
    )
    table.raise_for_invalid_rows(
        by_question.cumcount() >= MAX_SEEDS_PER_QUESTION, "photo", TOO_MANY_SEEDS
    )
    rows["seed"] = space.index_seeds(rows)
    table.raise_for_invalid_rows(rows["seed"] < 0, given[0], UNLISTED_SEED)
    return rows
