"""Seeds that are one choice among a few names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from daer_core.data.photos import BOX_COLUMNS, WHOLE_PHOTO
from daer_core.errors import DaerError, format_truncated_list
from daer_core.formats import answers
from daer_core.formats.answers import Answers
from daer_core.formats.choices import Vocabulary
from daer_core.formats.seed_files import read_answers
from daer_core.formats.tables import normalize_name
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.optimizers import minimize_lbfgs
from daer_core.seeds.markers import SeedRole
from daer_core.seeds.noise import LabeledAnswers, NoiseModel
from daer_core.seeds.panel import Case, Line, Panel, make_thumbnail
from daer_core.seeds.space import SeedSpace, build_question_table

_MAX_VALUES_SHOWN = 6
# Until a study says otherwise, this share of answers is wrong, spread evenly over the choices.
_INITIAL_ACCURACY, _INITIAL_ERROR_RATE = 0.9, 0.1
# An answer must raise the odds of its choice, or no answer would be on target.
_MIN_BONUS = 1e-3
_LABELING_CONFIG = """\
<View>
  <Header value={prompt}/>
  <Choices name="{name}" toName="picture" choice="{mode}" showInline="true">
{choices}
  </Choices>
  <Image name="picture" value="$image"/>
</View>
"""


@dataclass(frozen=True)
class ChoiceNoiseModel(NoiseModel):
    """Two parameters: an exponent on the prior, and a log-odds bonus for the answer given.

    A seeding model knows much the same as the prior, so its answers get a small bonus.
    """

    choice_count: int

    def get_initial_parameters(self) -> Tensors:
        bonus = math.log(_INITIAL_ACCURACY / (_INITIAL_ERROR_RATE / (self.choice_count - 1)))
        return {"weights": torch.tensor([1.0, bonus], device=get_current_device())}

    def fit(self, groups: Iterable[LabeledAnswers]) -> Tensors:
        groups = list(groups)
        initial = self.get_initial_parameters()["weights"]
        parameters = {"weights": initial.clone().requires_grad_()}
        count = 1 + sum(len(group.seeds) for group in groups)

        def compute_loss() -> Tensor:
            total = (parameters["weights"] - initial).square().sum()
            for group in groups:
                sharpness, bonus = parameters["weights"]
                is_given = functional.one_hot(group.seeds, self.choice_count)
                logits = sharpness * group.prior["gold"][group.rows] + bonus * is_given
                gold = group.gold[group.rows]
                total = total + functional.cross_entropy(logits, gold, reduction="sum")
            return total / count

        minimize_lbfgs([parameters["weights"]], compute_loss)
        return {"weights": parameters["weights"].detach()}

    def compute_prior(self, parameters: Tensors, prior: Tensors, rows: Tensor) -> Tensor:
        return (parameters["weights"][0] * prior["gold"][rows]).softmax(1)

    def compute_on_target(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        is_target = functional.one_hot(seeds, self.choice_count).float()
        return is_target.mul(1 - self.get_outlier_rate(parameters))

    def compute_outlier(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        density = self.get_outlier_rate(parameters) / self.choice_count
        return torch.full((len(rows), seeds.shape[1]), density, device=seeds.device)

    def get_outlier_rate(self, parameters: Tensors) -> float:
        bonus = max(float(parameters["weights"][1]), _MIN_BONUS)
        return self.choice_count / (math.expm1(bonus) + self.choice_count)


class CategoricalSpace(SeedSpace):
    """A choice about the whole photo, which has one question.

    Args:
        names: The choices, two or more. A seed is an index into them.
        prompt: The question that annotators see.
        vocabulary: How readers recognize a choice. By default, by `names` in a column `choice`.
    """

    def __init__(
        self,
        names: Sequence[str],
        prompt: str = "Choose one.",
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.names, self.prompt = list(names), prompt
        self.vocabulary = vocabulary or Vocabulary(
            description=self.expected_choices,
            is_name=lambda text: self.parse_choice(text) is not None,
        )
        self.seed_columns = (self.vocabulary.column,)
        self.answer_columns = ("photo", *self.seed_columns)
        self.noise_model = ChoiceNoiseModel(len(self.names))

    @property
    def candidates(self) -> Tensor:
        """One-hot rows."""
        return torch.eye(len(self.names))

    def describe_seeds(self, values: Tensor, questions: pd.DataFrame) -> pd.DataFrame:
        names = [self.names[index] for index in values.argmax(1).tolist()]
        return pd.DataFrame({self.seed_columns[0]: names}, questions.index, dtype="str")

    def compute_aggregate(self, answers: Tensor) -> tuple[str, Tensor]:
        """A tie goes to the earliest answer."""
        votes = (answers[:, None] == answers[..., None]).sum(2)
        return "vote", answers.gather(1, votes.argmax(1, keepdim=True))[:, 0]

    @property
    def expected_choices(self) -> str:
        """What an error message says that an answer should be."""
        return f"one of {', '.join(self.names)}"

    def build_questions(self, table: pd.DataFrame) -> pd.DataFrame:
        """Complete a table for `Dataset.questions`.

        Args:
            table: A row for each photo: `photo` as a path from the data set's directory, `gold`
                as a choice's name, the labels, and optionally `split`.
        """
        gold = table["gold"].map(self.parse_choice)
        if unknown := table["gold"][gold.isna()].unique().tolist():
            raise DaerError(
                f"the gold seed {format_truncated_list(unknown)} is not {self.expected_choices}"
            )
        rows = table.assign(kind=0, gold=gold.astype("int64"), **{"class": table["gold"]})
        rows[BOX_COLUMNS] = WHOLE_PHOTO
        return build_question_table(rows)

    def parse_choice(self, text: str) -> int | None:
        """Return the seed that `text` names in any case or spacing, or None."""
        keys = [normalize_name(name) for name in self.names]
        return keys.index(normalize_name(text)) if normalize_name(text) in keys else None

    def read_answers(self, path: Path, columns: tuple[str, ...]) -> Answers:
        return read_answers(path, columns, vocabulary=self.vocabulary)

    def parse_answers(self, given: Answers, questions: pd.DataFrame) -> pd.DataFrame:
        rows = given.rows.assign(kind=0, by_model=False)
        given.raise_for_invalid_rows(
            rows["x"].notna(), "x", f"is a click, not {self.expected_choices}"
        )
        texts = rows["choice"]
        seeds = texts.map({text: self.parse_choice(text) for text in texts.unique()})
        given.raise_for_invalid_rows(
            seeds.isna() & (texts != ""), "choice", f"is not {self.expected_choices}"
        )
        rows[BOX_COLUMNS] = WHOLE_PHOTO
        rows["seed"] = seeds.astype(float).fillna(-1).astype("int64")
        rows[self.seed_columns[0]] = rows["seed"].map(dict(enumerate(self.names))).astype("str")
        return self.mark_blank_answers(rows, (rows["state"] == answers.SEED) & seeds.isna())

    def mark_blank_answers(self, rows: pd.DataFrame, is_blank: "pd.Series[bool]") -> pd.DataFrame:
        """Mark the `rows` that name a photo and no choice; by default they are empty answers."""
        return rows.assign(state=rows["state"].mask(is_blank, answers.EMPTY))

    def get_labeling_config(self) -> str:
        return self.format_labeling_config(self.names, "single")

    def format_labeling_config(self, options: Sequence[str], mode: str) -> str:
        """Return Label Studio's XML for these `options`; `mode` is `single` or `multiple`."""
        values = [*options, answers.NOT_VISIBLE]
        choices = "\n".join(f"    <Choice value={quoteattr(value)}/>" for value in values)
        return _LABELING_CONFIG.format(
            prompt=quoteattr(self.prompt), name=self.seed_columns[0], mode=mode, choices=choices
        )

    def describe_output(self, case: Case, output: NDArray[Any]) -> tuple[str, bool | None]:
        """Return one `output` of the task model as text, and whether it is right, if known."""
        if output.size > _MAX_VALUES_SHOWN:
            return f"array of shape {output.shape}", None
        return ", ".join(f"{value:.4g}" for value in output.ravel()), None

    def draw_case(self, case: Case) -> Panel:
        given = dict.fromkeys((role, int(s["seed"])) for role, s in case.list_seeds_with_roles())
        gold = case.question.get("gold")
        picture, title = make_thumbnail(case.photo), str(case.question["photo"])
        if case.prediction is None:
            return Panel(picture, title, [Line(role, self.names[seed]) for role, seed in given])

        lines = []
        for seed, name in enumerate(self.names):
            roles = [SeedRole.GOLD] * (seed == gold) + [role for role, s in given if s == seed]
            text, is_right = self.describe_output(case, case.prediction[seed])
            if case.values is not None and case.is_estimate:
                text += f" ({case.values[seed]:.0f})"
            label = name + (f" ({', '.join(roles)})" if roles else "")
            lines.append(Line(label, text, is_right, bool(roles)))
        return Panel(picture, title, lines)
