"""One table of results as Markdown, CSV and LaTeX, and the text of the numbers in it."""

import math
import re
from dataclasses import dataclass

import pandas as pd

from daer_core.evaluation.comparison import EstimateJson
from daer_core.formats.writers import escape_markdown, format_csv, format_markdown_table

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX_ESCAPES |= {character: "\\" + character for character in "&%$#_{}"}
# A row of a CSV file, by column.
Record = dict[str, str | float | None]


@dataclass(frozen=True)
class ResultTable:
    """A table with its title and notes.

    Attributes:
        name: The stem of its files.
        text_rows: The rows as text, by column.
        records: The same rows as numbers.
        group_column: A column that the page shows as headings over its rows, to save width.
    """

    name: str
    title: str
    text_rows: list[dict[str, str]]
    records: list[Record]
    notes: list[str]
    group_column: str | None = None

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.text_rows for name in row))

    @property
    def rows(self) -> list[list[str]]:
        return [[row.get(name, "") for name in self.header] for row in self.text_rows]

    def format_markdown(self) -> str:
        parts = [
            f"# {escape_markdown(self.title)}\n",
            format_markdown_table(self.header, self.rows),
        ]
        return "\n".join(parts + [escape_markdown(note) + "\n" for note in self.notes])

    def format_csv(self) -> str:
        return format_csv(pd.DataFrame(self.records))

    def format_latex(self) -> str:
        header, *body = (
            " & ".join(map(_escape_latex, row)) + r" \\" for row in (self.header, *self.rows)
        )
        title = re.sub(r"^Table \d+\. ", "", self.title)
        lines = [
            r"\begin{table*}",
            r"\centering",
            r"\begin{tabular}{l" + "r" * (len(self.header) - 1) + "}",
            *(r"\hline", header, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            r"\caption{" + _escape_latex(" ".join([title + ".", *self.notes])) + "}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"

    def format_files(self) -> dict[str, str]:
        """Return the table in each format, by file name."""
        texts = {"md": self.format_markdown(), "csv": self.format_csv(), "tex": self.format_latex()}
        return {f"{self.name}.{suffix}": text for suffix, text in texts.items()}


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` decimals."""
    return "n/a" if value is None or not math.isfinite(value) else f"{value:.{digits}f}"


def format_interval(interval: list[float] | None, digits: int = 3) -> str:
    """Format the two ends of `interval` with `digits` decimals."""
    return " to ".join(format_number(end, digits) for end in interval) if interval else "n/a"


def format_estimate(estimate: EstimateJson, digits: int = 3) -> str:
    """Format the value of `estimate` and its interval, with `digits` decimals."""
    value = format_number(estimate["value"], digits)
    return (
        f"{value} ({format_interval(estimate['interval'], digits)})"
        if estimate["interval"]
        else value
    )


def format_percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
