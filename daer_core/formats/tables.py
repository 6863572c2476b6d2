"""Tables as people save them: any usual separator, a title above the header, blank rows."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from daer_core.errors import DaerError, raise_for_invalid_rows

MAX_FILE_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 1_000
SEPARATORS = ",;\t|"
NUMBER = r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?"
_COULD_BE_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_MAX_HEADER_ROW = 50
_PROTECTED_FORMULA = r"^'\s*(['\s]*[=+\-@])"
_SUMMARY_ROW_LABELS = {"total", "totals", "grandtotal", "sum", "average", "mean"}

_ENCODINGS = {"utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be", "windows-1252"}
# Windows-1252 decodes nearly any bytes, so control characters are what reveals a binary file.
_BINARY_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
_BINARY_SEARCH_LENGTH = 4096

# A table that was copied from Markdown ends with this line.
_CODE_FENCE = "```"
_END_SENTINEL = "\uffff"

csv.field_size_limit(2**24)

Rows = Iterator[tuple[int, list[str]]]
# Given a row's cells as keys, names the columns that a header still needs.
MissingColumns = Callable[[set[str]], Sequence[str]]


class TruncatedFileError(DaerError):
    pass


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """A name without case, spacing or punctuation.

    >>> normalize_name(" Left front-wheel "), normalize_name("leftFrontWheel")
    ('leftfrontwheel', 'leftfrontwheel')
    """
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def normalize_names(names: "pd.Series[str]") -> "pd.Series[str]":
    return names.map({name: normalize_name(name) for name in names.unique()}).astype("str")


def require_columns(*columns: str) -> MissingColumns:
    """Return the header check of `read_table` for a table that needs all of `columns`."""
    return lambda keys: [column for column in columns if normalize_name(column) not in keys]


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by their row in the file, under the names as written."""

    path: Path
    cells: pd.DataFrame
    unit: str = "row"

    @cached_property
    def names(self) -> dict[str, str]:
        return {normalize_name(name): name for name in self.cells.columns}

    def __contains__(self, column: str) -> bool:
        return normalize_name(column) in self.names

    def __getitem__(self, column: str) -> "pd.Series[str]":
        """A column under any spelling of its name; empty cells if the table lacks it."""
        if column not in self:
            return pd.Series("", index=self.cells.index, dtype="str")
        return self.cells[self.names[normalize_name(column)]]

    def select_rows(self, keep: "pd.Series[bool]") -> "Table":
        return replace(self, cells=self.cells[keep])

    def select_prefixed_columns(self, prefix: str) -> "Table":
        """The columns named `prefix.something`, without the prefix."""
        start = re.compile(rf"{prefix}[\W_]*(?=[^\W_])", re.IGNORECASE)
        names = {name: start.sub("", name, 1) for name in self.cells.columns if start.match(name)}
        return replace(self, cells=self.cells[list(names)].rename(columns=names))

    def raise_for_invalid_rows(
        self, is_invalid: "pd.Series[bool]", column: str, cause: str
    ) -> None:
        """Raise a `DaerError` with the first invalid row's `column` and `cause`, if any."""
        if is_invalid.any():
            cells = self[column][is_invalid.to_numpy(bool)]
            raise_for_invalid_rows(self.path, cells, column, cause, self.unit)


def check_size(path: Path) -> None:
    """Raise a `DaerError` if `path` is missing or larger than `MAX_FILE_BYTES`."""
    try:
        size = path.stat().st_size
    except OSError as error:
        raise DaerError(f"{path}: {error.strerror}") from None
    if size > MAX_FILE_BYTES:
        raise DaerError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")


def read_text(path: Path) -> str:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252, which Excel writes."""
    from bs4.dammit import UnicodeDammit

    check_size(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DaerError(f"{path}: {error.strerror}") from None
    if not content:
        raise DaerError(f"{path}: the file is empty")
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if (
        decoded.original_encoding not in _ENCODINGS
        or (text and decoded.contains_replacement_characters)
        or _BINARY_CHARACTER.search(text, endpos=_BINARY_SEARCH_LENGTH)
    ):
        raise DaerError(
            f"{path}: the file is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8"
        )
    return io.StringIO(text, newline=None).read()


def read_table(
    path: Path, missing: MissingColumns, could_be_header: Callable[[list[str]], bool] = any
) -> Table:
    """Read CSV or Excel. The header is the first row that has every required column.

    Args:
        path: The file.
        missing: Given a row's normalized cells, lists the required columns that it lacks.
        could_be_header: A further check of a row's cells, as written.
    """
    nearest: Sequence[str] | None = None
    for _, rows in iterate_row_sources(path):
        for cells in _read_first_rows(rows):
            missing_columns = missing({normalize_name(cell) for cell in cells})
            if not missing_columns and not could_be_header(cells):
                missing_columns = missing(set())
            if not missing_columns:
                return Table(path, _build_frame(path, cells, rows))
            if nearest is None or len(missing_columns) < len(nearest):
                nearest = missing_columns
    if nearest is None:
        raise DaerError(f"{path}: the file is empty")
    raise DaerError(f"{path}: the header has no column {', '.join(nearest)}")


def _read_first_rows(rows: Rows) -> Iterator[list[str]]:
    # Under the wrong separator, a whole file can look cut off.
    with suppress(TruncatedFileError):
        for _, cells in islice(rows, _MAX_HEADER_ROW):
            yield cells


def iterate_row_sources(path: Path) -> Iterator[tuple[str, Rows]]:
    """Each way to split the file into non-blank rows: one per sheet, or one per separator."""
    if path.suffix.lower() in {".xlsx", ".xlsm"}:
        yield from _read_sheets(path)
        return
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + _MAX_HEADER_ROW:
        raise DaerError(f"{path}: more than the limit of {MAX_ROWS:,} rows; split it")
    for separator in SEPARATORS:
        yield separator, _parse_text_rows(path, text, separator)


def _parse_text_rows(path: Path, text: str, separator: str) -> Rows:
    # A quote that is never closed swallows this last line too.
    lines = chain(io.StringIO(text), [_END_SENTINEL])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    widths = (0, 0)
    try:
        for number, cells in enumerate(reader, 1):
            if cells and cells[-1].endswith(_END_SENTINEL):
                is_short = widths[1] < widths[0] and not text.rstrip(" \t").endswith("\n")
                # MTurk's rows are shorter than their header.
                is_short &= not (number == 3 and text.endswith('"'))
                if cells != [_END_SENTINEL] or is_short:
                    row, cause = (
                        (number - 1, "it ends in mid-row")
                        if cells == [_END_SENTINEL]
                        else (number, "a quote is never closed")
                    )
                    raise TruncatedFileError(f"{path}, row {row}: the file seems cut off: {cause}")
            elif any(map(str.strip, cells)) and cells != [_CODE_FENCE]:
                widths = widths[1], len(cells)
                yield number, cells
    except csv.Error as error:
        raise DaerError(f"{path}, row {reader.line_num}: {error}") from None


def _read_sheets(path: Path) -> Iterator[tuple[str, Rows]]:
    import openpyxl

    check_size(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise DaerError(f"{path}: unpacks to more than {MAX_FILE_BYTES:,} bytes; split it")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(
                io.BytesIO(path.read_bytes()), read_only=True, data_only=True
            )
    except DaerError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise DaerError(f"{path}: not a whole Excel workbook ({error})") from None
    for sheet in book.worksheets:
        sheet.reset_dimensions()
        yield sheet.title, _read_sheet_rows(path, sheet.iter_rows(values_only=True))


def _read_sheet_rows(path: Path, rows: Iterable[Sequence[object]]) -> Rows:
    try:
        for number, values in enumerate(rows, 1):
            cells = ["" if value is None else str(value) for value in values]
            if any(map(str.strip, cells)):
                yield number, cells
    except Exception as error:
        raise DaerError(f"{path}: not a whole Excel workbook ({error})") from None


def _build_frame(path: Path, header: list[str], rows: Rows) -> pd.DataFrame:
    header = [name.strip() for name in header]
    while not header[-1]:
        header.pop()
    width = len(header)
    if width > MAX_COLUMNS:
        raise DaerError(f"{path}: more than the limit of {MAX_COLUMNS:,} columns")
    keys = [normalize_name(name) for name in header]
    if repeated := [
        name for name, key in zip(header, keys, strict=True) if key and keys.count(key) > 1
    ]:
        raise DaerError(f"{path}: the header repeats the column {repeated[0]!r}")

    numbers: list[int] = []
    body: list[tuple[str, ...]] = []
    for number, cells in rows:
        if len(cells) != width:
            if any(map(str.strip, cells[width:])):
                raise DaerError(
                    f"{path}, row {number}: {len(cells)} cells under a header of {width}; "
                    "put quotes around a cell that holds the separator"
                )
            cells = (cells + [""] * width)[:width]
        if len(body) == MAX_ROWS:
            raise DaerError(f"{path}: more than the limit of {MAX_ROWS:,} rows; split it")
        # Files that were joined end to end repeat their header.
        if cells != header:
            numbers.append(number)
            # The garbage collector would traverse a million lists repeatedly; it untracks tuples.
            body.append(tuple(cells))
    if body and normalize_name(label := next(filter(str.strip, body[-1]))) in _SUMMARY_ROW_LABELS:
        raise DaerError(f"{path}, row {numbers[-1]}: {label!r} seems to sum up the rest; delete it")
    columns = list(zip(*body, strict=True)) or [()] * width
    return pd.DataFrame(
        {
            name: pd.Series(column, index=numbers, dtype="str")
            .str.strip()
            .pipe(_remove_formula_guards)
            for name, key, column in zip(header, keys, columns, strict=True)
            if key
        }
    )


def _remove_formula_guards(column: "pd.Series[str]") -> "pd.Series[str]":
    """Undo `format_csv`'s escaping, so that daer's own files round-trip."""
    if not column.str.startswith("'").any():
        return column
    return column.str.replace(_PROTECTED_FORMULA, r"\1", regex=True)


def read_numbers(table: Table, *columns: str, blank_is_nan: bool = False) -> pd.DataFrame:
    """Parse columns together: one unambiguous decimal comma resolves `1,234` for all of them.

    Args:
        table: The cells.
        columns: The columns to parse.
        blank_is_nan: Whether a blank cell is NaN, or else an error.
    """
    present = [column for column in columns if column in table or not blank_is_nan]
    texts = {column: table[column].str.replace("\u2212", "-") for column in present}
    is_ambiguous = {
        column: text.str.fullmatch(_COULD_BE_THOUSANDS) for column, text in texts.items()
    }
    uses_decimal_comma = any(
        (text.str.contains(",", regex=False) & ~is_ambiguous[column]).any()
        for column, text in texts.items()
    )
    thousands_mark = "." if uses_decimal_comma else ","

    numbers = {}
    for column, text in texts.items():
        blank = text == ""
        if not blank_is_nan:
            table.raise_for_invalid_rows(blank, column, "is missing")
        table.raise_for_invalid_rows(
            ~blank & ~text.str.fullmatch(NUMBER), column, "is not a number"
        )
        table.raise_for_invalid_rows(
            is_ambiguous[column] & text.str.contains(thousands_mark, regex=False),
            column,
            "could be a decimal or thousands; write decimals one way, with no thousands mark",
        )
        numbers[column] = text.str.replace(",", ".").mask(blank, "nan").astype(float)
        table.raise_for_invalid_rows(numbers[column].abs() == np.inf, column, "is too large")
    return pd.DataFrame({name: numbers.get(name, np.nan) for name in columns}, table.cells.index)


def read_integers(table: Table, *columns: str) -> pd.DataFrame:
    """Parse the `columns` of `table` as 32-bit integers."""
    numbers = read_numbers(table, *columns)
    for column in columns:
        table.raise_for_invalid_rows(numbers[column] % 1 != 0, column, "is not a whole number")
        table.raise_for_invalid_rows(numbers[column].abs() >= 2**31, column, "is too large")
    return numbers.astype("int64")
