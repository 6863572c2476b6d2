"""The error that users are meant to read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


class DaerError(Exception):
    """A fault that the user can mend. The message names the file, the row and the cause."""


def format_truncated_list(items: Sequence[object], most: int = 5) -> str:
    """List the first few items of a long complaint.

    >>> format_truncated_list(range(8), most=3)
    '0, 1, 2 and 5 more'
    """
    listed = ", ".join(str(item) for item in items[:most])
    return listed if len(items) <= most else f"{listed} and {len(items) - most} more"


def raise_for_invalid_rows(
    path: Path, cells: "pd.Series[Any]", column: str, cause: str, unit: str = "row"
) -> None:
    """Stop if there are any faulty cells, which are indexed by their row in the file."""
    if len(cells):
        first, *others = cells.index.unique().tolist()
        also = f" (also {unit} {format_truncated_list(others)})" if others else ""
        value = str(cells.iloc[0])[:120]
        named = f"{column} {value!r}" if value else column
        raise DaerError(f"{path}, {unit} {first}: {named} {cause}{also}")


def format_error(error: DaerError | OSError) -> str:
    """The system's errors, such as a full disk, in the same form as ours."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
