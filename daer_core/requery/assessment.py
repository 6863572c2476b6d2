"""Bringing the log's scores and estimates up to date for some questions."""

from dataclasses import replace

import numpy as np
import pandas as pd

from daer_core.data.frames import concat_nonempty, is_in
from daer_core.errors import DaerError
from daer_core.formats import answers
from daer_core.requery import matching
from daer_core.requery.estimates import (
    PREDICTED,
    USED,
    Assessor,
    compute_bases,
    select_current_estimates,
    select_fused_marks,
)
from daer_core.requery.log import AnswerLog, conform_table
from daer_core.requery.matching import ImageIndex
from daer_core.seeds.space import SeedSpace

_FILE_COLUMNS = ["file", "digest"]


def assess_questions(
    log: AnswerLog,
    questions: "pd.Index[str]",
    seed_space: SeedSpace,
    index: ImageIndex,
    assess: Assessor,
    new_marks: pd.DataFrame | None = None,
    is_replanned: bool = False,
) -> AnswerLog:
    """Return the scored `answers` and the `estimates` that `log` lacks for `questions`.

    Args:
        log: With any new marks, which have no score yet.
        questions: Those whose answers may have changed.
        seed_space: The task's.
        index: Finds the photos. A question whose photo is gone keeps its answers' own scores.
        assess: The models.
        new_marks: Rows with a `question`, and its photo's `file` and `digest`.
        is_replanned: Whether to score every seed again. A missing photo is then an error.
    """
    current = log.get_current_answers()
    marks = current[is_in(current["question"], questions) & (current["state"] == answers.SEED)]
    if is_replanned:
        marks = marks.assign(score=np.nan)
    fused = select_fused_marks(marks)["question"]
    unfused = fused[~is_in(fused, select_current_estimates(log.estimates, marks).index)]
    due = pd.concat([marks["question"][marks["score"].isna()], unfused])
    history = select_fused_marks(current[~is_in(current["question"], due)])
    # An audit compares an expert's seed with the model's, where no person had answered.
    unasked = log.estimates[log.estimates["basis"] == ""][["question"]].drop_duplicates()
    unasked = unasked[is_in(unasked["question"], due) & ~is_in(unasked["question"], fused)]
    marks = concat_nonempty(conform_table("answers", unasked.assign(state=answers.EMPTY)), marks)
    marks = marks[is_in(marks["question"], due)].join(log.get_questions(), on="question")

    marks = attach_files(marks, seed_space, index, is_replanned, new_marks)
    if marks.empty:
        return AnswerLog()

    assessment = assess(marks, history)
    scored = assessment.marks[marks["score"].isna()[assessment.marks.index]]
    predicted = scored.filter(regex=f"^{PREDICTED}").columns
    rows = conform_table("answers", scored, *seed_space.seed_columns, *predicted)
    return replace(_conform_estimates(assessment.estimates, marks), answers=rows)


def attach_files(
    rows: pd.DataFrame,
    seed_space: SeedSpace,
    index: ImageIndex,
    is_required: bool,
    known: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Add the `file` and `digest` of the photo to `rows`, which have their question's columns.

    Args:
        rows: Any number for each question.
        seed_space: The task's.
        index: Finds the photos.
        is_required: Whether a missing photo is an error, or only drops its rows.
        known: Rows with a `question` and those two columns, which are not looked up again.
    """
    known = (
        pd.DataFrame(columns=["question", *_FILE_COLUMNS], dtype="str") if known is None else known
    )
    files = known.drop_duplicates("question").set_index("question")[_FILE_COLUMNS]
    others = rows[~is_in(rows["question"], files.index)].drop_duplicates("question")
    if len(others):
        references = others["location"].mask(others["location"] == "", others["photo"])
        photos, errors = matching.find_photos(references.drop_duplicates(), seed_space, index)
        for reference, error in errors.items() if is_required else ():
            raise DaerError(f"the photo {reference!r} {error}")
        resolved = photos[_FILE_COLUMNS].reindex(references).set_axis(others["question"]).dropna()
        files = pd.concat([resolved, files]) if len(files) else resolved
    return rows.join(files, on="question", how="inner").reset_index(drop=True)


def assess_unasked(questions: pd.DataFrame, assess: Assessor) -> AnswerLog:
    """Return the estimates of `questions` with no answer, which have `file` and `digest`."""
    marks = conform_table("answers", questions[["question"]].assign(state=answers.EMPTY))
    rows = marks.join(questions.reset_index(drop=True)[questions.columns.difference(marks.columns)])
    return _conform_estimates(assess(rows, marks[:0]).estimates, marks)


def _conform_estimates(estimates: pd.DataFrame, marks: pd.DataFrame) -> AnswerLog:
    """Return the log's rows for `estimates` that rest on `marks`."""
    outputs = estimates.filter(regex=f"^({PREDICTED}|{USED}(?!seed$))").columns
    rows = estimates.assign(basis=compute_bases(marks, estimates["question"]))
    return AnswerLog(estimates=conform_table("estimates", rows, *outputs))
