"""Reads CSV as spreadsheets save it, in any of their encodings, separators and ways to write a number."""

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import chardet

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
"""Spreadsheets save in these. Given all code pages, a detector misreads a file with few accented letters."""
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 20
SPACES = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
NUMBERS = {
    mark: re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}


class TableError(Exception):
    """A table cannot be read. The message says where in the file, and what to mend."""


@dataclass(frozen=True)
class Cell:
    """The text of one cell, with its place in the file for messages."""

    line: int
    position: int
    column: str
    text: str

    def error(self, problem: str) -> TableError:
        return TableError(f"line {self.line}, column {self.position} ({self.column}): {problem}")


def read_table(
    data: bytes, required: Collection[str], optional: Collection[str], numeric: Collection[str]
) -> Iterator[tuple[dict[str, Cell], dict[str, str | float]]]:
    """Yields each row's cells and values, by column. Other columns, blank rows and a title are passed over."""
    text = _decode(data)
    separator, rows = _find_header(text, required)
    line, header = next(rows)
    places = _places(line, header, required, optional)
    table = []
    for line, row in rows:
        if any(row[len(header) :]):
            raise TableError(
                f"line {line} has {len(row)} values, and the header {len(header)}. "
                f"Put quotes around a value that holds {separator!r}."
            )
        if any(row):
            row += [""] * (len(header) - len(row))
            table.append({c: Cell(line, i + 1, c, row[i]) for c, i in places.items() if row[i] or c in required})
    mark = _decimal_mark([cell for cells in table for cell in cells.values() if cell.column in numeric], separator)
    for cells in table:
        yield cells, {column: _number(c, mark) if column in numeric else c.text for column, c in cells.items()}


def _decode(data: bytes) -> str:
    encoding = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=sys.maxsize)["encoding"]
    if encoding is None:
        raise TableError("it is a workbook, or has control characters. Save the sheet as CSV.")
    return data.decode(encoding, errors="replace")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            yield line, [value.strip() for value in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {line}: {error}. A quote may be left open.") from None


def key_of(title: str) -> str:
    """Returns a title in lower case with underscores, so that "Batch size" matches batch_size."""
    return "_".join(re.findall(r"[^\W_]+", title.casefold()))


def _find_header(text: str, required: Collection[str]) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Returns the separator, and the rows from the header on."""
    start = "".join(io.StringIO(text, newline="").readlines()[:MAX_TITLE_LINES])[:100_000]
    for separator in SEPARATORS:
        for line, row in _rows(start, separator):
            if sum(key_of(title) in required for title in row) >= 2:
                return separator, (row for row in _rows(text, separator) if row[0] >= line)
    problem = "no header was found" if text.strip() else "it is empty"
    raise TableError(f"{problem}. The first line must name the columns {', '.join(required)}.")


def _places(line: int, header: list[str], required: Collection[str], optional: Collection[str]) -> dict[str, int]:
    keys = [key_of(title) for title in header]
    if missing := [column for column in required if column not in keys]:
        raise TableError(f"line {line}: the header lacks {', '.join(missing)}. It has {', '.join(map(repr, header))}.")
    if twice := [column for column in (*required, *optional) if keys.count(column) > 1]:
        raise TableError(f"line {line}: the header has {twice[0]} twice. Remove one.")
    return {column: keys.index(column) for column in (*required, *optional) if column in keys}


def _digits(cell: Cell) -> str:
    return SPACES.sub("", unicodedata.normalize("NFKC", cell.text)).removesuffix("%").strip()


def _decimal_mark(cells: list[Cell], separator: str) -> str:
    """Returns the table's decimal mark. 1,234 can be read in two ways, so the first unambiguous number decides."""
    doubtful = None
    for cell in cells:
        digits = _digits(cell)
        marks = [mark for mark, pattern in NUMBERS.items() if pattern.fullmatch(digits)]
        if len(marks) == 1:
            return marks[0]
        if marks and ("," in digits or ("." in digits and separator != ",")):
            doubtful = doubtful or cell
    if doubtful:
        raise doubtful.error(
            f"{doubtful.text!r} may have decimals or thousands, and no other number tells which. "
            "Save the file without thousands separators, and with other than three decimals."
        )
    return "."


def _number(cell: Cell, mark: str) -> float:
    digits = _digits(cell)
    if not NUMBERS[mark].fullmatch(digits):
        if any(pattern.fullmatch(digits) for pattern in NUMBERS.values()):
            raise cell.error(f"{cell.text!r} does not have the decimal mark {mark!r}, as earlier numbers do.")
        raise cell.error(f"{cell.text[:80]!r} is not a number." if cell.text else "it is empty. Give it a number.")
    value = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
    return value / 100 if cell.text.endswith("%") else value
