"""Answers from any labelling tool, in one shape: a row for each click or choice."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from daer_core.data.frames import conform_columns
from daer_core.data.photos import BOX_COLUMNS
from daer_core.errors import DaerError, raise_for_invalid_rows
from daer_core.formats.tables import Table, normalize_names, read_numbers

MAX_JSON_DEPTH = 64

# The states of a row. The first three are answers.
SEED, EMPTY, NOT_VISIBLE = "seed", "empty", "not visible"
SAYS_NOT_VISIBLE = r"not[\W_]*visible"
# SKIPPED is a mark that daer does not understand; its `reason` says why.
REJECTED, PENDING, SKIPPED = "rejected", "pending", "skipped"

PHOTO_COLUMNS = ("photo", "image_url", "image", "img", "url")
# What a question is about, in any click task. A question id implies them.
SUBJECT_COLUMNS = ("photo", "object", "keypoint")
_QUESTION_COLUMNS = ["question", *SUBJECT_COLUMNS, "instance", "try"]
_PROVENANCE_COLUMNS = ["answer", "project", "task_id", "created_at", "updated_at"]
# `worker_id` names a person, so no table that daer stores has that column.
_PROVENANCE_COLUMNS += ["worker_id"]
_WORKER_COLUMNS = ("annotator", "annotator_id", "worker", "worker_id")
_TEXT_COLUMNS = [*_QUESTION_COLUMNS, *_PROVENANCE_COLUMNS, "state", "reason", "choice"]
# `width` and `height` are the size at which the photo was shown; without them, `percent`
# says whether x and y are percentages or pixels of the photo itself.
_NUMBER_COLUMNS = ["x", "y", "width", "height", *BOX_COLUMNS]
_DTYPES = {"row": "int64"} | dict.fromkeys(_TEXT_COLUMNS, "str")
_DTYPES |= dict.fromkeys(_NUMBER_COLUMNS, "float64") | {"percent": "bool", "label": "str"}


@dataclass(frozen=True)
class Answers:
    """`rows` has a fresh index; its column `row` says where in the file each came from."""

    path: Path
    rows: pd.DataFrame
    # The file's own columns or task data, by `row`.
    fields: Table
    unit: str = "row"
    # Label Studio leaves skipped tasks out of its JSON-MIN and CSV exports.
    omits_skipped: bool = False

    def select_rows(self, keep: "pd.Series[bool]") -> "Answers":
        return replace(self, rows=self.rows[keep])

    def raise_for_invalid_rows(
        self, is_invalid: "pd.Series[bool]", column: str, cause: str
    ) -> None:
        """Raise a `DaerError` with the first invalid row's `column` and `cause`, if any."""
        if not is_invalid.any():
            return
        invalid = self.rows.loc[is_invalid.to_numpy(bool)]
        raise_for_invalid_rows(
            self.path, invalid[column].set_axis(invalid["row"]), column, cause, self.unit
        )


def read_question_columns(table: Table) -> pd.DataFrame:
    """What each row asked about: the columns that daer's own tasks carry, and their aliases."""
    questions = pd.DataFrame({name: table[name] for name in _QUESTION_COLUMNS})
    for alias in (alias for alias in PHOTO_COLUMNS[1:] if alias in table):
        questions["photo"] = questions["photo"].mask(questions["photo"] == "", table[alias])
    if "object_name" in table and "keypoint" not in table:
        # In the paper's own tasks, `object` names the keypoint.
        questions["object"], questions["keypoint"] = table["object_name"], table["object"]
    box = read_numbers(table, *BOX_COLUMNS, blank_is_nan=True)
    is_partial = box.isna().any(axis=1) & box.notna().any(axis=1)
    for column in BOX_COLUMNS:
        table.raise_for_invalid_rows(
            is_partial & box[column].isna(), column, "is missing from the box"
        )
    return questions.join(box)


def read_worker_ids(table: Table) -> "pd.Series[str]":
    """Return who answered each row of a plain table, or a blank."""
    name = next((name for name in _WORKER_COLUMNS if name in table), "")
    return table[name].str.removesuffix(".0")


def build_answers(fields: Table, questions: pd.DataFrame, marks: pd.DataFrame) -> Answers:
    """Join `marks`, of which a `row` of `fields` can have several, to that row of `questions`."""
    rows = marks.join(questions, on="row").reset_index(drop=True)
    rows = conform_columns(rows, _DTYPES)
    # The label names the keypoint only where nothing else says what was asked.
    rows["keypoint_from_label"] = (rows["keypoint"] == "") & (rows["question"] == "")
    rows["keypoint"] = rows["keypoint"].mask(rows["keypoint_from_label"], rows.pop("label"))
    # A submission without a seed has a mark for each label, and those may be one question.
    is_repeat = rows[rows["state"] != SEED].duplicated()
    return Answers(
        fields.path,
        rows.drop(is_repeat.index[is_repeat]).reset_index(drop=True),
        fields,
        fields.unit,
    )


def compute_identities(rows: pd.DataFrame) -> "pd.Series[str]":
    """An answer's identity: its tool's id within its project and question, else its value.

    The rows need `photo` and `kind` resolved, so that spellings do not count.
    """

    def hash_rows(frame: pd.DataFrame) -> "pd.Series[str]":
        return pd.util.hash_pandas_object(frame, index=False).astype("str")

    question = rows[["photo", "question"]].join(rows[BOX_COLUMNS].round(3))
    value = question.join(rows[["x", "y"]].round(3)).join(rows[["try", "choice", "state"]])
    # A correction may change the labels, so a keypoint counts only if the task named it.
    keypoint = rows["keypoint"].mask(rows["keypoint_from_label"], "")
    key = question.assign(
        answer=rows["answer"],
        object=normalize_names(rows["object"]),
        keypoint=normalize_names(keypoint),
    )
    by_id = hash_rows(key)
    # JSON-MIN and CSV exports have no project: there, the creation time tells projects apart.
    for name in ("created_at", "project"):
        known = rows[name].mask(rows[name] == "")
        groups = known.groupby(by_id)
        only_value = groups.transform("first").where(groups.transform("nunique") == 1)
        by_id = by_id + "/" + known.fillna(only_value).fillna("")
    return by_id.mask(
        rows["answer"] == "", "=" + hash_rows(value.assign(kind=rows["kind"].astype("str")))
    )


def concat_files(files: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the rows of `files`. An answer with a later version is `superseded`."""
    rows = pd.concat([table.assign(file=n) for n, table in enumerate(files)], ignore_index=True)
    rows["identity"] = compute_identities(rows)
    # Within one file, equal answers without ids come from different people.
    versions = rows[["updated_at", "file"]].assign(row=rows["row"].where(rows["answer"] != "", 0))
    rank = versions.groupby(list(versions)).ngroup()
    return rows.assign(superseded=rank < rank.groupby(rows["identity"]).transform("max"))


def number_assignments(rows: pd.DataFrame) -> "pd.Series[int]":
    """Return one number for the `rows` of `concat_files` that came in one submission."""
    return rows.groupby(["file", "row", "answer"]).ngroup()


def parse_number(record: Mapping[str, Any], key: str, optional: bool = False) -> float:
    """Return `record[key]` as a finite number, or NaN if it is `optional` and blank."""
    value = record.get(key)
    if optional and value in (None, ""):
        return math.nan
    if value is None:
        raise ValueError(f"{key} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(f"{key} is not a number")
    try:
        number = float(value)
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{key} is not a number")
    return number


def parse_json(text: str, location: str, column: str = "") -> Any:
    """Parse `text`, with a depth limit. Errors name its `location` and `column`."""
    suffix = f" in the column {column}" if column else ""
    depth_error = DaerError(
        f"{location}: JSON nested deeper than the limit of {MAX_JSON_DEPTH}{suffix}"
    )
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        raise DaerError(f"{location}: not whole, valid JSON{suffix} ({error})") from None
    level = [parsed]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return parsed
    raise depth_error
