"""Tables of scores, and of additional errors where there is gold, as CSV, Excel or Parquet."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from daer_core.errors import DaerError, format_truncated_list, raise_for_invalid_rows
from daer_core.formats.tables import MAX_ROWS, check_size, normalize_name, read_numbers, read_table
from daer_core.params import PLANNING_METHOD

ERROR, SCORE = "additional_error", "score_"
_LABEL_COLUMNS = ("question", "photo", "run", "fold", "class")
_KEY_COLUMNS = ["question", "run"]
_SCORE_NAME = re.compile(r"\s*score[\s_.:-]+(\S.*)", re.IGNORECASE)


@dataclass(frozen=True)
class ScoreTable:
    """`raw` is the file's table; `values` has its known columns under their canonical names."""

    raw: pd.DataFrame
    values: pd.DataFrame


def list_methods(table: pd.DataFrame) -> list[str]:
    """Return the method of each `score_<method>` column of `table`."""
    return [name.removeprefix(SCORE) for name in table.columns if name.startswith(SCORE)]


def normalize_method_name(raw: str) -> str:
    return re.sub(r"[\s-]+", "_", raw.strip().lower())


def read_scores(path: Path, with_errors: bool = True, accept_plan: bool = False) -> ScoreTable:
    """Read and validate a table of scores.

    Args:
        path: A CSV, Excel or Parquet file.
        with_errors: Whether `additional_error` is required.
        accept_plan: Whether a table with no `score_<method>` may be one of daer's own plans. Its
            `score` is the counterfactual score, and NaN for a question that has no seed.
    """

    def find_missing_columns(keys: set[str]) -> list[str]:
        missing_columns = [ERROR] if with_errors and normalize_name(ERROR) not in keys else []
        has_score = any(key.startswith("score") and (accept_plan or key != "score") for key in keys)
        return missing_columns if has_score else [*missing_columns, "score_<method>"]

    def could_be_header(cells: list[str]) -> bool:
        # A title such as "Scores of May" is no header.
        return any(
            _SCORE_NAME.match(c) or (accept_plan and normalize_name(c) == "score") for c in cells
        )

    if path.suffix.lower() in {".parquet", ".pq"}:
        raw, table = _read_parquet(path), None
        missing_columns = find_missing_columns({normalize_name(name) for name in raw.columns})
    else:
        table = read_table(path, find_missing_columns, could_be_header)
        raw, missing_columns = table.cells, []
    names = _map_canonical_names(path, list(raw.columns), with_errors)
    plan_columns = []
    if accept_plan and not any(canonical.startswith(SCORE) for canonical in names.values()):
        plan_columns = [name for name in raw.columns if normalize_name(name) == "score"][:1]
        names |= dict.fromkeys(plan_columns, SCORE + PLANNING_METHOD)
    numeric = [name for name, canonical in names.items() if canonical not in _LABEL_COLUMNS]
    if missing_columns or not any(canonical.startswith(SCORE) for canonical in names.values()):
        raise DaerError(
            f"{path}: there is no column {', '.join(missing_columns or ['score_<method>'])}"
        )
    if raw.empty:
        raise DaerError(f"{path}: the table has no rows")

    values = raw[list(names)].copy()
    if table:
        values[numeric] = read_numbers(table, *numeric, blank_is_nan=bool(plan_columns))
    for name, canonical in names.items():
        cells = raw[name]
        if canonical in _LABEL_COLUMNS:
            raise_for_invalid_rows(
                path,
                cells[cells.isna() | (cells == "")].astype("str").fillna(""),
                name,
                "is missing",
            )
            continue
        is_blank = cells.isna() | (cells == "")
        if name not in plan_columns:
            blanks = cells[is_blank].astype("str").fillna("")
            raise_for_invalid_rows(path, blanks, name, "is missing or not a number")
        values[name] = pd.to_numeric(values[name], errors="coerce").astype(float)
        raise_for_invalid_rows(
            path, cells[~np.isfinite(values[name]) & ~is_blank], name, "is not a finite number"
        )
        if canonical == ERROR:
            raise_for_invalid_rows(path, cells[values[name] < 0], name, "is negative")
    return ScoreTable(raw, values.rename(columns=names))


def _map_canonical_names(path: Path, columns: list[str], with_errors: bool) -> dict[str, str]:
    known = {normalize_name(name): name for name in (*_LABEL_COLUMNS, *[ERROR] * with_errors)}
    names: dict[str, str] = {}
    for column in columns:
        score = _SCORE_NAME.match(column)
        if (
            canonical := SCORE + normalize_method_name(score[1])
            if score
            else known.get(normalize_name(column))
        ):
            if canonical in names.values():
                raise DaerError(f"{path}: the header repeats the column {column!r}")
            names[column] = canonical
    return names


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    from pyarrow import parquet

    check_size(path)
    try:
        file = parquet.ParquetFile(path)
        if file.metadata.num_rows > 10 * MAX_ROWS:
            raise DaerError(f"{path}: more than the limit of {10 * MAX_ROWS:,} rows")
        frame: pd.DataFrame = file.read().to_pandas(ignore_metadata=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DaerError(f"{path}: not a whole Parquet file ({error})") from None
    frame = frame.drop(columns="__index_level_0__", errors="ignore")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def read_external_scores(path: Path, method: str, study: pd.DataFrame) -> NDArray[np.float64]:
    """Read `method`'s score for each row of `study`, which `path` must match one to one."""
    table = read_scores(path, with_errors=False).values
    methods = list_methods(table)
    column = SCORE + (methods[0] if len(methods) == 1 else method)
    if missing_columns := [name for name in (*_KEY_COLUMNS, column) if name not in table]:
        raise DaerError(f"{path}: there is no column {', '.join(missing_columns)}")

    table_keys, expected_keys = (_build_keys(rows) for rows in (table, study))
    raise_for_invalid_rows(
        path, table_keys[table_keys.duplicated()], "question and run", "stand twice"
    )
    raise_for_invalid_rows(
        path,
        table_keys[~table_keys.isin(expected_keys)],
        "question and run",
        "are not in the study",
    )
    if missing := expected_keys[~expected_keys.isin(table_keys)].tolist():
        raise DaerError(
            f"{path}: there is no row for the question and run {format_truncated_list(missing, 3)}"
        )
    return np.asarray(table[column].set_axis(table_keys).loc[expected_keys], np.float64)


def _build_keys(rows: pd.DataFrame) -> "pd.Series[str]":
    question, run = (rows[name].astype("str").str.lower() for name in _KEY_COLUMNS)
    return question + " " + run.str.replace(r"[.,]0*$", "", regex=True)
