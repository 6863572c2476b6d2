"""The interface of a seed space."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from daer_core.data.dataset import STUDY, JsonObject, compute_question_ids
from daer_core.data.photos import read_photo_size
from daer_core.errors import DaerError, format_truncated_list
from daer_core.formats.answers import Answers
from daer_core.formats.seed_files import read_answers
from daer_core.formats.urls import extract_path
from daer_core.seeds.noise import NoiseModel
from daer_core.seeds.panel import Case, Panel

PhotoSize = tuple[int, int]


class SeedSpace(ABC):
    """A type of seed: its candidates, answer parsing, annotation tasks, noise model and drawing.

    A seed is identified by its index among a question's candidates.

    Attributes:
        seed_columns: The columns that hold a seed in tables of answers.
        answer_columns: The columns that a plain table of answers must have.
        question_columns: The columns that a table for `daer ask` must have.
        matching_columns: The columns of the data set's questions that `parse_answers` reads,
            beside the photo, the box and `kind`.
        noise_model: How answers deviate from gold.
        is_enumerable: Whether every seed, gold included, is one of the fixed `candidates`. If
            so, a question's response is computed once, cached, and drawn as a map.
    """

    seed_columns: tuple[str, ...]
    answer_columns: tuple[str, ...]
    question_columns: tuple[str, ...] = ("photo",)
    matching_columns: tuple[str, ...] = ()
    noise_model: NoiseModel
    is_enumerable: ClassVar[bool] = True

    @property
    @abstractmethod
    def candidates(self) -> Tensor:
        """The values of the seeds that all questions share, as [candidates, dimensions]."""

    @property
    def candidate_count(self) -> int:
        """The number of a response's first columns, which do not depend on the answers given."""
        return len(self.candidates)

    def group_candidates(self) -> tuple[Tensor, Tensor]:
        """Return the anchors, and for each candidate the index of the anchor that stands for it.

        The anchors are the few candidates to which a posterior is rounded, and from which a
        repaired seed is chosen. By default every candidate is one.
        """
        indices = torch.arange(self.candidate_count)
        return indices, indices

    def get_seed_values(self, response: Mapping[str, Tensor]) -> Tensor:
        """Return the value of each column of `response`, as [questions, columns, dimensions]."""
        if "seed" in response:
            return response["seed"]
        predictions = response["prediction"]
        return self.candidates.to(predictions.device).expand(len(predictions), -1, -1)

    @abstractmethod
    def describe_seeds(self, values: Tensor, questions: pd.DataFrame) -> pd.DataFrame:
        """Return the `seed_columns` for a row of `values` to each of `questions`."""

    def compute_aggregate(self, answers: Tensor) -> tuple[str, Tensor] | None:
        """Return the usual rule for several `answers` [questions, answers]: its name and seeds."""
        return None

    def are_alike(self, first: Tensor, second: Tensor) -> Tensor:
        """Whether two people who gave the seeds `first` and `second` meant the same."""
        return first == second

    def transfer_deviations(self, targets: Tensor, golds: Tensor, answers: Tensor) -> Tensor:
        """Return seeds that deviate from `targets` as `answers` do from their `golds`.

        It simulates repeat answers, in an enumerable space.
        """
        return targets.where(answers == golds, answers.where(answers != targets, golds))

    @abstractmethod
    def parse_answers(self, given: Answers, questions: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each answer and question that it may serve.

        Args:
            given: Answers whose rows also have their photo's `photo_id` and `size`.
            questions: The data set's questions.

        Returns:
            The rows with their box, `kind`, `state`, `seed` (-1 for none) and `seed_columns`;
            `by_model` if a seeding model is to give the seed; and a `reason` if the answer is
            not used as given. An answer that serves no question has no box.
        """

    @abstractmethod
    def draw_case(self, case: Case) -> Panel:
        """Draw a question with its seeds and, where `case` has them, values for all candidates."""

    def read_answers(self, path: Path, columns: tuple[str, ...]) -> Answers:
        """Read MTurk results, a Label Studio export, or a plain table that has `columns`."""
        return read_answers(path, columns)

    def get_photo_size(self, path: Path) -> PhotoSize:
        """Return the width and height of the photo at `path`."""
        return read_photo_size(path)

    def resolve_photo_ids(self, references: "pd.Series[str]", known: Set[str]) -> "pd.Series[str]":
        """Replace each path or URL in `references` that ends in a `known` photo id by that id."""

        def resolve_id(reference: str) -> str:
            parts = extract_path(reference).split("/")
            suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
            return next((suffix for suffix in suffixes if suffix in known), reference)

        return references.map(resolve_id).astype("str")

    def index_seeds(self, answers: pd.DataFrame) -> "pd.Series[int]":
        """Return each answer's column in a response that is computed for exactly these answers."""
        return answers["seed"]

    def expand_questions(self, given: Answers) -> Answers:
        """Turn the rows of a table for `daer ask` into empty answers, one for each question."""
        return replace(given, rows=given.rows.assign(x=np.nan, y=np.nan, choice=""))

    def describe_questions(self, questions: pd.DataFrame) -> pd.DataFrame:
        """Return the columns that, with the photo, tell an annotator which question is meant."""
        return questions[[]]

    def get_labeling_config(self) -> str | None:
        """Return Label Studio's XML configuration, or None if annotation tasks are CSV only."""
        return None

    def create_annotation_task(self, data: JsonObject, size: PhotoSize) -> JsonObject:
        """Return a Label Studio task around a question's `data`, for a photo of `size`."""
        return {"data": data}


def build_question_table(table: pd.DataFrame) -> pd.DataFrame:
    """Add `question`, `path` and the default `split` to rows with `photo`, a box and `kind`."""
    questions = table.assign(path=table["photo"], split=table.get("split", STUDY))
    questions.insert(0, "question", compute_question_ids(questions))
    repeated = questions["photo"][questions["question"].duplicated()].tolist()
    if repeated:
        raise DaerError(
            f"the data set repeats a question on the photo {format_truncated_list(repeated)}"
        )
    return questions.reset_index(drop=True)
