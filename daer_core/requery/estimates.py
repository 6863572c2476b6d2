"""What the models make of a question's answers together, and which of those rows is current."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from daer_core.data.frames import is_in
from daer_core.formats import answers

# Where the seed in use comes from: one person's answer; the best of several; no person's answer,
# though there is one; and a model, since no person has answered.
ANSWER, FUSED, REPAIRED, MODEL = "answer", "fused", "repaired", "model"
USED, PREDICTED = "used_", "predicted_"


@dataclass(frozen=True)
class Assessment:
    """The models' results for some questions.

    Attributes:
        marks: The given rows that hold a seed, each with its own `score`, `predicted_*` and
            `additional_error`, as if it were the only answer.
        estimates: For each question that does not have only experts' seeds, the columns of the
            log's `estimates` other than `basis`.
    """

    marks: pd.DataFrame
    estimates: pd.DataFrame


# Takes a row for each seed of a question, and one without a seed if the model is to answer it.
# The second table has the crowd's other scored seeds, which tell how reliable each annotator is.
Assessor = Callable[[pd.DataFrame, pd.DataFrame], Assessment]


def select_fused_marks(marks: pd.DataFrame) -> pd.DataFrame:
    """Return the `marks` that are evidence of gold: the crowd's seeds, or else a seeding model's.

    A seeding model reads only the photo, so beside the prior and a person it adds little.
    """
    is_seed = (marks["state"] == answers.SEED).to_numpy() & ~marks["is_expert"].to_numpy(bool)
    if (by_model := marks["by_model"].to_numpy(bool)).any():
        is_seed &= ~(by_model & is_in(marks["question"], marks["question"][is_seed & ~by_model]))
    seeds: pd.DataFrame = marks[is_seed]
    return seeds


def compute_bases(marks: pd.DataFrame, questions: "pd.Series[str]") -> "pd.Series[str]":
    """Return for each of `questions` the versions of its fused `marks`, joined in sorted order."""
    fused, bases = select_fused_marks(marks), defaultdict[str, str](str)
    pairs = zip(fused["version"].tolist(), fused["question"].tolist(), strict=True)
    for version, question in sorted(set(pairs)):
        bases[question] += version
    return pd.Series([bases[question] for question in questions.tolist()], questions.index, "str")


def select_current_estimates(estimates: pd.DataFrame, marks: pd.DataFrame) -> pd.DataFrame:
    """Return, by question, the latest of `estimates` that rests on exactly the current `marks`.

    A question has none if 0.1.0 planned it, or a withdrawal left answers that were never fused.
    """
    current = estimates[estimates["basis"] == compute_bases(marks, estimates["question"])]
    return current.drop_duplicates("question", keep="last").set_index("question")
