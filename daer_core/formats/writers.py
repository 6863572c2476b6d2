"""CSV and Markdown, with users' text escaped so that it is never a formula or markup."""

import re
from collections.abc import Sequence

import pandas as pd

from daer_core.formats.tables import NUMBER


def format_csv(frame: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> print(format_csv(pd.DataFrame({"photo": ["=1+1", "-2"], "x": [-1, 2]})), end="")
    photo,x
    '=1+1,-1
    -2,2
    """
    guarded = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        guarded[name] = _escape_formulas(frame[name].astype("str"))
    header = _escape_formulas(pd.Series(frame.columns, dtype="str")).tolist()
    return guarded.to_csv(index=False, header=header, lineterminator="\n")


def _escape_formulas(cells: "pd.Series[str]") -> "pd.Series[str]":
    # A bare carriage return is not quoted by the writer, and would start a new row.
    cells = cells.str.replace("\r", "\n")
    # Text that only looks guarded gets an apostrophe too, so that it reads back as it was.
    is_formula = cells.str.match(r"['\s]*[=+\-@]")
    return (
        cells.mask(is_formula & ~cells.str.fullmatch(NUMBER), "'" + cells)
        if is_formula.any()
        else cells
    )


def escape_markdown(text: object) -> str:
    r"""Return `text` on one line, with Markdown's special characters escaped.

    >>> print(escape_markdown("left_wheel | <b>*"))
    left_wheel \| \<b\>\*
    """
    return re.sub(r"[\\`*<>|&~]|\](?=\()|\b_|_\b", r"\\\g<0>", " ".join(str(text).split()))


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format `rows` under `header`, with every cell escaped."""
    lines = [list(map(escape_markdown, header)), ["---"] * len(header)]
    lines += [list(map(escape_markdown, row)) for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_preview(frame: pd.DataFrame, row_count: int = 5) -> str:
    """Format the first `row_count` rows of `frame` as a Markdown table."""
    return format_markdown_table(
        list(frame.columns), frame.head(row_count).round(3).to_numpy(object).tolist()
    )
