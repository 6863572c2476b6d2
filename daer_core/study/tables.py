"""The study's seeds side by side with their errors and every method's scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daer_core.evidence import Lesson
from daer_core.formats.score_tables import ERROR, SCORE, read_external_scores
from daer_core.methods.baselines import PrecomputedBaseline, RandomBaseline, ResponseBaseline
from daer_core.params import PLANNING_METHOD
from daer_core.task.info import TaskDescription, TaskInfo
from daer_core.task.method import score_without_labels
from daer_core.task.model import RESPONSE_ENTRIES

_WORKING_COLUMNS = ["row", "repeat", "seeder", "paired", "assignment"]


@dataclass(frozen=True)
class ScoreTables:
    """The study's results.

    Attributes:
        paired: A row for each paired seed and run, as the paper's tables use them.
        calibration: For each question the best-scored seed, as a plan would choose it.
        by_seed: DAER's and the counterfactual score of every seed, paired or not.
        invalid_error_count: Errors that are negative or not finite, or that a gold seed adds.
        unscored_count: Seeds that lack a method's score.
    """

    paired: pd.DataFrame
    calibration: pd.DataFrame
    by_seed: pd.DataFrame
    invalid_error_count: int
    unscored_count: int


def list_baselines(info: TaskInfo, response: Iterable[str]) -> Mapping[str, str]:
    """Return display names by baseline: those of `info`, or else the statistics of `response`."""
    if info.baselines is not None:
        return info.baselines
    names = [name for name in response if name not in RESPONSE_ENTRIES]
    return {name: name.replace("_", " ").capitalize() for name in names}


def describe_task(info: TaskInfo, response: Iterable[str]) -> TaskDescription:
    """Return `info` as the findings and the report read it, with the baselines of `response`."""
    return {
        "title": info.title,
        "unit": info.loss_unit,
        "baselines": dict(list_baselines(info, response)),
        "gold_baselines": list(info.gold_baselines),
        "paper_table": info.paper.table,
        "published_amae": info.paper.amae,
        "published_rejections": info.paper.rejected_shares,
    }


def build_score_tables(
    info: TaskInfo,
    lesson: Lesson,
    precomputed: pd.DataFrame,
    learned: Sequence[Sequence[pd.DataFrame]],
    external: Mapping[str, Path],
    by_fold: bool,
) -> ScoreTables:
    """Score the baselines, and join all methods' scores to the study's seeds.

    Args:
        info: The task's.
        lesson: All questions that have a response, and the study's seeds.
        precomputed: `score_<name>` for the baselines that are not lookups in the response.
        learned: For each learned method, the `RunResult.scores` of each run.
        external: The file of each method whose scores were computed elsewhere.
        by_fold: Whether a run is a fold, or else a pair of a seeder and a repeat.
    """
    rows = lesson.evidence.rows_of(lesson.seeds).numpy()
    questions = lesson.questions.iloc[rows].reset_index(drop=True)
    table = lesson.seeds.join(questions[["photo", "class", "fold"]])
    table = table.assign(run=0, row=lesson.seeds.index)
    table[ERROR] = lesson.get_seed_errors()
    table[SCORE + "random"] = score_without_labels(RandomBaseline(), lesson)
    table[SCORE + "oracle"] = table[ERROR]
    for name in list_baselines(info, lesson.evidence.response):
        if any(SCORE + name in runs[0] for runs in learned):
            continue
        scores = precomputed.get(SCORE + name)
        baseline = ResponseBaseline(name) if scores is None else PrecomputedBaseline(scores)
        table[SCORE + name] = score_without_labels(baseline, lesson)
    for runs in learned:
        joined = pd.concat(runs)
        keys = [key for key in ("row", "repeat") if key in joined and key in table]
        table = table.merge(joined, how="left", on=keys)
    table = table.assign(run=_name_runs(table, by_fold)).sort_values(["run", "row"])

    paired = table[table["paired"]].drop(columns=_WORKING_COLUMNS, errors="ignore")
    for name, path in external.items():
        paired[SCORE + name] = read_external_scores(path, name, paired)
    first_run = table[(table["seeder"] == 0) & (table["repeat"] == 0)]
    best = first_run.sort_values([SCORE + PLANNING_METHOD, "row"]).drop_duplicates("question")
    by_seed = table[table["repeat"] == 0].sort_values("row")
    return ScoreTables(
        paired,
        best.sort_values("row").drop(columns=_WORKING_COLUMNS, errors="ignore"),
        by_seed[[SCORE + "daer", SCORE + PLANNING_METHOD]].reset_index(drop=True),
        _count_invalid_errors(table, lesson),
        int(table.filter(like=SCORE).isna().any(axis=1).sum()),
    )


def _name_runs(table: pd.DataFrame, by_fold: bool) -> "pd.Series[Any]":
    if by_fold and not table["repeat"].any():
        return table["fold"]
    unit = "fold" if by_fold else "seeder"
    return f"{unit}_" + table[unit].astype(str) + "/rejector_" + table["repeat"].astype(str)


def _count_invalid_errors(table: pd.DataFrame, lesson: Lesson) -> int:
    gold = table["question"].map(lesson.questions.set_index("question")["gold"])
    # An error measured at the exact click can be positive in gold's own cell.
    is_gold = (table["seed"] == gold) & (ERROR not in lesson.seeds)
    is_valid = table[ERROR].between(0, np.inf, inclusive="left") & ~(is_gold & (table[ERROR] > 0))
    return int((~is_valid).sum())
