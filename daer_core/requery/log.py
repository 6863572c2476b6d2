"""The append-only log of a task's questions, answers, decisions and annotation tasks."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import pandas as pd

from daer_core.data.frames import concat_nonempty, conform_columns, is_in
from daer_core.data.photos import BOX_COLUMNS

# The `try` of an expert's task, and the `round` of a delivery that answers no task.
EXPERT_ROUND, NO_ROUND = 0, -1
# Why a delivery has no `version`, and so retracts its answer.
CORRECTED, REJECTED, UNREADABLE = "corrected", "rejected", "unreadable"
PHOTO_REPLACED, OMITTED = "photo replaced", "omitted"

# Each table's columns and their dtypes. Rows are in the order in which they were appended.
SCHEMAS: dict[str, dict[str, str]] = {
    # The last row of a question holds.
    "questions": {
        "question": "str",
        "photo": "str",
        "photo_id": "str",
        # The photo directory's name and the path in it; and a hash of the file's content.
        "location": "str",
        "content_id": "str",
        "url": "str",
        "photo_width": "int64",
        "photo_height": "int64",
        **dict.fromkeys(BOX_COLUMNS, "int64"),
        "kind": "int64",
        # What `kind` stands for, where the task has no fixed list of kinds.
        "object": "str",
        "instance": "str",
        "fold": "int64",
        "is_replaced": "bool",
    },
    # A row for each mark in one version of an answer. The task adds its seed columns and
    # `predicted_*`. A replan appends the row again with a new score.
    "answers": {
        "answer": "str",
        "version": "str",
        "content": "str",
        "question": "str",
        "state": "str",
        "by_model": "bool",
        "is_expert": "bool",
        # What identifies the annotation in its tool. All but `key` may be unknown, and blank.
        "key": "str",
        "subject": "str",
        "project": "str",
        "created_at": "str",
        "try": "str",
        "has_tool_id": "bool",
        # A pseudonym and the evidence of `annotators.py`, if annotators are tracked.
        "annotator": "str",
        "outlier_ratio": "float64",
        "seed": "int64",
        "score": "float64",
        "additional_error": "float64",
    },
    # The seed to use, given the answers whose versions `basis` lists. `version` and `content` name
    # the best of their marks. The task adds `used_*` for its seed columns, and `predicted_*`.
    "estimates": {
        "question": "str",
        "basis": "str",
        "version": "str",
        "content": "str",
        "seed_source": "str",
        "used_seed": "int64",
        "score": "float64",
        # The fall in `score` that one more answer from the crowd is expected to bring.
        "value": "float64",
        "additional_error": "float64",
        # From its prediction to the one under an expert's seed, if there is such a seed.
        "expert_distance": "float64",
    },
    # The values of `plan.id_columns`. The last row of a question and a name holds.
    "identifiers": {"file_id": "str", "question": "str", "name": "str", "value": "str"},
    # What each file said of each answer. The last delivery that is not withdrawn holds.
    "deliveries": {
        "file_id": "str",
        "batch": "str",
        "row": "int64",
        "answer": "str",
        "version": "str",
        "cause": "str",
        "question": "str",
        "round": "int64",
        "task_id": "str",
        "updated_at": "str",
        # For an omitted task, when it may be issued again.
        "retry_at": "str",
    },
    "decisions": {
        "file_id": "str",
        "question": "str",
        "decision": "str",
        "score": "float64",
        "threshold": "float64",
    },
    "tasks": {
        "file_id": "str",
        "question": "str",
        "try": "int64",
        # The task file's path in the task's reports, without its suffix.
        "task": "str",
        # First-round tasks and audits are no reviews, and cost no budget.
        "is_review": "bool",
        "issued_at": "str",
    },
}


def conform_table(name: str, rows: pd.DataFrame | None = None, *extra: str) -> pd.DataFrame:
    """Like `conform_columns`, for `rows` in the schema `name` with `extra` columns."""
    if not extra and (rows is None or not len(rows)):
        return _create_empty_table(name).copy(deep=False)
    return conform_columns(pd.DataFrame() if rows is None else rows, SCHEMAS[name], *extra)


@cache
def _create_empty_table(name: str) -> pd.DataFrame:
    return conform_columns(pd.DataFrame(), SCHEMAS[name])


def join_round_keys(rows: pd.DataFrame, round_column: str) -> "pd.Series[str]":
    """Return one string for each row's question and round."""
    return rows["question"] + "/" + rows[round_column].astype("str")


@dataclass(frozen=True)
class AnswerLog:
    """The tables of `SCHEMAS`. The deliveries of `withdrawn_files` no longer count."""

    questions: pd.DataFrame = field(default_factory=lambda: conform_table("questions"))
    answers: pd.DataFrame = field(default_factory=lambda: conform_table("answers"))
    deliveries: pd.DataFrame = field(default_factory=lambda: conform_table("deliveries"))
    decisions: pd.DataFrame = field(default_factory=lambda: conform_table("decisions"))
    tasks: pd.DataFrame = field(default_factory=lambda: conform_table("tasks"))
    estimates: pd.DataFrame = field(default_factory=lambda: conform_table("estimates"))
    identifiers: pd.DataFrame = field(default_factory=lambda: conform_table("identifiers"))
    withdrawn_files: frozenset[str] = frozenset()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: value for name, value in vars(self).items() if name in SCHEMAS}

    def append(self, *others: "AnswerLog") -> Self:
        """Return this log with the rows of `others` after its own."""
        tables = {
            name: concat_nonempty(table, *(other.tables[name] for other in others))
            for name, table in self.tables.items()
        }
        return replace(self, withdrawn_files=self.withdrawn_files, **tables)

    def get_questions(self) -> pd.DataFrame:
        """Return each question's latest row, in the order in which the questions first came."""
        latest = self.questions.drop_duplicates("question", keep="last").set_index("question")
        return latest.reindex(pd.Index(self.questions["question"].unique(), name="question"))

    def get_deliveries(self) -> pd.DataFrame:
        """Return the deliveries that are not withdrawn."""
        if not self.withdrawn_files:
            return self.deliveries.copy(deep=False)
        return self.deliveries[~self.deliveries["file_id"].isin(self.withdrawn_files)]

    def get_current_answers(self) -> pd.DataFrame:
        """Return the marks of each answer's current version, with the `batch` that first had it."""
        deliveries = self.get_deliveries()
        current = deliveries.drop_duplicates("answer", keep="last")["version"]
        first = deliveries.drop_duplicates("version")[["version", "batch"]]
        marks = self.answers.drop_duplicates(["version", "content"], keep="last")
        return first[is_in(first["version"], current)].merge(marks, on="version")

    def get_open_tasks(self) -> pd.DataFrame:
        """Return the unanswered tasks, with `retry_at` on those that an export omitted.

        A task stays answered when its answer is withdrawn, since the tool will not show it again.
        """
        if self.tasks.empty:
            return self.tasks.assign(retry_at=self.tasks["task"])
        answered = self.deliveries[self.deliveries["cause"] != OMITTED]
        answered = answered[is_in(answered["question"], self.tasks["question"])]
        keys = join_round_keys(self.tasks, "try")
        omitted = self.get_deliveries().loc[lambda rows: rows["cause"] == OMITTED]
        retry_at = omitted["retry_at"].groupby(join_round_keys(omitted, "round")).last()
        tasks = self.tasks.assign(retry_at=keys.map(retry_at).astype("str").fillna(""))
        return tasks[~is_in(keys, join_round_keys(answered, "round"))]
