"""The tables of format 1 records, as an answer log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daer_core.data.frames import concat_nonempty, is_in
from daer_core.data.hashing import hash_ids
from daer_core.planning.plan import ACCEPT
from daer_core.requery.ingestion import compute_versions
from daer_core.requery.log import (
    EXPERT_ROUND,
    NO_ROUND,
    REJECTED,
    SCHEMAS,
    AnswerLog,
    conform_table,
)


@dataclass(frozen=True)
class Format1Record:
    """A plan or a first round, with its Parquet tables by name."""

    file_id: str
    batch: str
    created_at: str
    tables: Mapping[str, pd.DataFrame]


def convert_records(records: Sequence[Format1Record], current: Sequence[str]) -> AnswerLog:
    """Convert `records`, oldest first.

    Args:
        records: All of a task's records.
        current: The ids of the plans that still counted, in the order of their batches.
    """
    log, converted = AnswerLog(), {}
    rounds: dict[tuple[str, str], int] = {}
    last_tries: dict[str, int] = {}
    for record in records:
        marks = record.tables.get("answers", conform_table("answers"))
        questions = concat_nonempty(record.tables.get("asked", marks[:0]), marks)
        tasks = record.tables.get("issued", conform_table("tasks")).assign(
            file_id=record.file_id, is_review=bool(record.batch), issued_at=record.created_at
        )
        log = log.append(
            AnswerLog(_convert_questions(questions), tasks=conform_table("tasks", tasks))
        )
        if len(marks):
            marks = _convert_marks(marks, log.tasks)
            # Format 1 kept no round, so an answer is to the last task that was issued before it.
            keys = zip(marks["answer"], marks["question"], marks["try"], strict=True)
            marks["round"] = [
                rounds.setdefault((answer, question), int(given or last_tries.get(question, 1)))
                for answer, question, given in keys
            ]
            marks["round"] = marks["round"].mask(marks["is_expert"], EXPERT_ROUND)
        crowd_tasks = tasks[tasks["try"] != EXPERT_ROUND]
        last_tries.update(zip(crowd_tasks["question"], crowd_tasks["try"], strict=True))
        converted[record.file_id] = record, marks

    for file_id in [*(other for other in converted if other not in current), *current]:
        record, marks = converted[file_id]
        rejected = record.tables.get("withdrawn", marks[:0])["answer"].astype("str")
        retractions = log.deliveries[is_in(log.deliveries["answer"], rejected)]
        retractions = retractions.assign(version="", cause=REJECTED, round=NO_ROUND)
        deliveries = concat_nonempty(retractions, marks).drop_duplicates(["answer", "question"])
        # The task's own columns, its seed's and its prediction's, come after `seed`.
        outputs = marks.loc[:, "seed":].columns.difference([*SCHEMAS["answers"], "round"], False)
        decisions = record.tables.get("decisions") if file_id in current else None
        additions = AnswerLog(
            answers=conform_table("answers", marks, *outputs),
            deliveries=conform_table("deliveries", deliveries),
            decisions=_convert_decisions(conform_table("decisions", decisions)),
        )
        for table in (additions.deliveries, additions.decisions):
            table["file_id"] = file_id
        additions.deliveries["batch"] = record.batch
        log = log.append(additions)
    return log


def _convert_questions(rows: pd.DataFrame) -> pd.DataFrame:
    questions = conform_table("questions", rows.drop_duplicates("question"))
    # Outside the data set, a photo's id was the hash of its content and its name its location.
    is_new = questions["photo"] != questions["photo_id"]
    questions["location"] = questions["photo"].where(is_new, "")
    questions["content_id"] = questions["photo_id"].where(is_new, "")
    return questions


def _convert_marks(marks: pd.DataFrame, tasks: pd.DataFrame) -> pd.DataFrame:
    """An answer without a tool's id was known by a hash of its content and its `try`."""
    marks = marks.rename(columns={"expert": "is_expert"})
    marks = marks.assign(key=marks["answer"], has_tool_id=True, **{"try": ""})
    hashes = marks["answer"].str.removeprefix("expert ")
    for given in ["", *map(str, tasks["try"].unique())]:
        is_match = hashes == hash_ids("a", marks["content"], pd.Series(given, marks.index))
        marks.loc[is_match, ["has_tool_id", "try"]] = False, given
    return marks.assign(version=compute_versions(marks))


def _convert_decisions(decisions: pd.DataFrame) -> pd.DataFrame:
    """A status now follows from the threshold, which must therefore give the stored decision."""
    scores, thresholds = decisions["score"], decisions["threshold"]
    if_accepted = np.fmax(thresholds, scores)
    if_rejected = thresholds.mask(thresholds >= scores, np.nextafter(scores, -np.inf))
    return decisions.assign(
        threshold=if_rejected.mask(decisions["decision"] == ACCEPT, if_accepted)
    )
