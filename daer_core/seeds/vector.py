"""Seeds that are vectors of numbers: listed, or sampled and joined by the answers given."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from daer_core.data.photos import BOX_COLUMNS, WHOLE_PHOTO
from daer_core.formats import answers
from daer_core.formats.answers import Answers
from daer_core.formats.tables import read_numbers, read_table, require_columns
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.optimizers import minimize_lbfgs
from daer_core.seeds.markers import SeedRole
from daer_core.seeds.noise import LabeledAnswers, NoiseModel
from daer_core.seeds.panel import Case, Line, Panel, make_thumbnail
from daer_core.seeds.space import PhotoSize, SeedSpace

# Every answer to a question adds a column to the responses of all questions.
MAX_SEEDS_PER_QUESTION = 200
TOO_MANY_SEEDS = f"has more than the limit of {MAX_SEEDS_PER_QUESTION} seeds"
UNLISTED_SEED = "is not one of the task's `seeds`"
# The prior's log-odds are taken as they are, and raised by 2 since a person chose the seed.
_INITIAL_WEIGHTS = (1.0, 2.0)
# The share of incorrect answers, which weighs as much as ten answers.
_INITIAL_OUTLIER_RATE, _PSEUDO_ANSWERS = 0.2, 10
# Keeps the exponential of a log-odds finite in float32, also in a product with a cost.
_MAX_LOG_ODDS = 60


class CorrectnessNoiseModel(NoiseModel):
    """The log-odds that an answer is as good as gold, linear in the prior's `odds` for it."""

    def get_initial_parameters(self) -> Tensors:
        initial = {"weights": _INITIAL_WEIGHTS, "outlier_rate": (_INITIAL_OUTLIER_RATE,)}
        return {name: torch.tensor(v, device=get_current_device()) for name, v in initial.items()}

    def fit(self, groups: Iterable[LabeledAnswers]) -> Tensors:
        groups = list(groups)
        initial = self.get_initial_parameters()["weights"]
        odds = torch.cat([group.prior["odds"][group.rows, group.seeds] for group in groups])
        is_correct = torch.cat([group.is_correct for group in groups])
        weights = initial.clone().requires_grad_()

        def compute_loss() -> Tensor:
            cross_entropy = functional.binary_cross_entropy_with_logits(
                weights[0] * odds + weights[1], is_correct.float()
            )
            return cross_entropy + (weights - initial).square().sum() / len(odds)

        minimize_lbfgs([weights], compute_loss)
        outlier_count = (~is_correct).sum() + _PSEUDO_ANSWERS * _INITIAL_OUTLIER_RATE
        outlier_rate = outlier_count / (len(is_correct) + _PSEUDO_ANSWERS)
        return {"weights": weights.detach(), "outlier_rate": outlier_rate[None]}

    def compute_on_target(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        """Times the prior's weight for the answer's own column, this is the answer's odds."""
        (sharpness, bonus), cells = parameters["weights"], (rows[:, None], seeds)
        log_ratios = sharpness * prior["odds"][cells] + bonus - prior["gold"][cells]
        ratios = log_ratios.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).exp()
        return torch.mul(ratios[..., None], functional.one_hot(seeds, prior["gold"].shape[1]))

    def compute_outlier(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        return torch.ones(len(rows), seeds.shape[1], device=seeds.device)

    def get_outlier_rate(self, parameters: Tensors) -> float:
        return float(parameters["outlier_rate"])


class VectorSpace(SeedSpace):
    """A vector of numbers about a whole file, which has one question. Answers come as tables.

    Args:
        names: The names of the vector's dimensions.
        listed: Every possible seed, or None if seeds are sampled.
        sample_count: The number of seeds sampled for each question, if none are listed.
    """

    is_enumerable = False

    def __init__(
        self, names: Sequence[str], listed: Sequence[Sequence[float]] | None, sample_count: int
    ) -> None:
        self.seed_columns = tuple(f"seed_{name}" for name in names)
        self.gold_columns = [f"gold_{name}" for name in names]
        self.answer_columns = ("photo", *self.seed_columns)
        self.noise_model = CorrectnessNoiseModel()
        self.is_listed = listed is not None
        values = np.empty((0, len(names))) if listed is None else np.asarray(listed, float)
        table = pd.DataFrame(values.reshape(len(values), len(names)), columns=self.seed_columns)
        self._listed = table.drop_duplicates(ignore_index=True)
        self._sample_count = sample_count

    @property
    def candidates(self) -> Tensor:
        """The listed seeds; no rows if seeds are sampled."""
        return torch.tensor(self._listed.to_numpy(np.float32))

    @property
    def candidate_count(self) -> int:
        return len(self._listed) if self.is_listed else self._sample_count

    def describe_seeds(self, values: Tensor, questions: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(values.double().cpu().numpy(), questions.index, self.seed_columns)

    def index_seeds(self, answers: pd.DataFrame) -> "pd.Series[int]":
        """Return each seed's index in the list (-1 if absent), or a column after the samples."""
        if not self.is_listed:
            return self.candidate_count + answers.groupby("question").cumcount()
        matches = answers[self._listed.columns].merge(self._listed.reset_index(), how="left")
        return matches["index"].fillna(-1).astype("int64").set_axis(answers.index)

    def read_answers(self, path: Path, columns: tuple[str, ...]) -> Answers:
        table, names = read_table(path, require_columns(*columns)), self.seed_columns
        is_hidden = table[names[0]].str.fullmatch(answers.SAYS_NOT_VISIBLE, case=False)
        seeds = read_numbers(table.select_rows(~is_hidden), *names, blank_is_nan=True)
        seeds = seeds.reindex(is_hidden.index)
        is_given = seeds.notna().any(axis=1)
        for name in names:
            table.raise_for_invalid_rows(is_given & seeds[name].isna(), name, "is missing")
        states = np.select(
            [is_hidden, is_given], [answers.NOT_VISIBLE, answers.SEED], answers.EMPTY
        )
        marks = pd.DataFrame({"row": seeds.index, "state": states})
        marks["worker_id"] = answers.read_worker_ids(table).to_numpy()
        given = answers.build_answers(table, answers.read_question_columns(table), marks)
        return replace(given, rows=given.rows.join(seeds, on="row"))

    def get_photo_size(self, path: Path) -> PhotoSize:
        """A "photo" may be any file, such as a clip, so it has no size."""
        return 0, 0

    def resolve_photo_ids(self, references: "pd.Series[str]", known: Set[str]) -> "pd.Series[str]":
        return references.str.replace("\\", "/")

    def parse_answers(self, given: Answers, questions: pd.DataFrame) -> pd.DataFrame:
        rows = given.rows.assign(kind=0, by_model=False)
        rows[BOX_COLUMNS] = WHOLE_PHOTO
        is_excess = rows.groupby("photo_id").cumcount() >= MAX_SEEDS_PER_QUESTION
        given.raise_for_invalid_rows(is_excess, "photo", TOO_MANY_SEEDS)
        rows["seed"] = self.index_seeds(rows)
        is_unlisted = (rows["seed"] < 0) & (rows["state"] == answers.SEED)
        given.raise_for_invalid_rows(is_unlisted, self.seed_columns[0], UNLISTED_SEED)
        return rows

    def draw_case(self, case: Case) -> Panel:
        vectors = [(SeedRole.GOLD, case.question, self.gold_columns)]
        vectors += [
            (role, seed, list(self.seed_columns)) for role, seed in case.list_seeds_with_roles()
        ]
        lines = [
            Line(role, ", ".join(f"{row[name]:.4g}" for name in columns))
            for role, row, columns in vectors
            if columns[0] in row
        ]
        return Panel(make_thumbnail(case.photo), str(case.question["photo"]), lines)
