"""Splitting a table of images into headings and rows, as a spreadsheet or a script may save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from qnet.charsets import read_text
from qnet.data.readers.naming import SPLITS, split_in
from qnet.errors import DataError, FileError
from qnet.images import SUFFIXES, UNREADABLE

_SEPARATORS = "\t;|, "  # The likelier one is to be inside a cell, the later it comes.
_ROWS_SEARCHED = 50  # to choose the separator
_ROWS_SAMPLED = 200
_PICTURES = SUFFIXES + UNREADABLE
_SPACED = re.compile(rf'"?(.*?(?:{"|".join(map(re.escape, _PICTURES))}))"?(?:\s+(.*))?', re.I)
_FILE_NAME = re.compile(r".*\.[a-z]\w{1,4}$", re.I)
_PATH_HEADING = re.compile(r"((file|path|image|img|photo|name|id)[ _.-]?)+|\d+", re.I)  # 0: pandas


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet(NamedTuple):
    file: Path
    headings: list[str]  # empty if the file has none
    rows: list[Row]

    @property
    def sample(self) -> list[Row]:
        """The first row that names an image, and more from all over the table."""
        first = next(row for row in self.rows if _names_an_image(row, self.file))
        return [first, *self.rows[:: len(self.rows) // _ROWS_SAMPLED + 1]]

    def place(self, row: Row) -> str:
        return f"{self.file}, line {row.line}"


def read_sheet(file: Path) -> Sheet:
    """The rows that name images, and the headings above them. Titles and blank rows are dropped."""
    text = read_text(file)
    if (separator := _separator(text, file)) is None:
        raise DataError(
            f"{file} has no row with an image's path, such as cat.jpg, and a label, separated by a "
            "comma, semicolon, tab or space"
            if text.strip()
            else f"{file} is empty"
        )
    rows = list(_rows(text, separator, file))
    start = next(n for n, row in enumerate(rows) if _names_an_image(row, file))
    first, body = rows[start], rows[start:]
    last = max(n for n, cell in enumerate(first.cells) if cell)
    path_at = next(n for n, cell in enumerate(first.cells) if is_path(cell, file))
    while start and _is_data(rows[start - 1], body, path_at):
        start -= 1
    above = [row.cells for row in rows[:start] if len(row.cells) > last]
    return Sheet(file, above[-1] if above else [], rows[start:])


def lists_images(file: Path) -> bool:
    """Whether a file has rows with an image's path and something more."""
    try:
        return _separator(read_text(file), file) is not None
    except FileError:  # It is not text, which is an error only if it is meant to be read.
        return split_in(file.stem) is not None or file.stem in ("_classes", "labels", "metadata")


def is_path(cell: str, table: Path) -> bool:
    if cell.lower().endswith(_PICTURES):
        return True
    # A table's own name is a title. pathlib would raise for a cell that cannot be a path.
    return cell != table.name and os.path.isfile(table.parent / cell)  # noqa: PTH113


def as_label(cell: str) -> str:
    """Scripts write the class number 7 as 7.0 or 7.00e+00."""
    if re.fullmatch(r"\d+\.\d+[eE]\+\d\d", cell) and float(cell).is_integer():
        return f"{float(cell):.0f}"
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", cell))


def _names_an_image(row: Row, file: Path) -> bool:
    return any(is_path(cell, file) for cell in row.cells)


def _is_data(row: Row, body: list[Row], path_at: int) -> bool:
    """Whether a row above the first image is like those below, though its file was not found."""
    path, others = row.at(path_at), [n for n, c in enumerate(row.cells) if c and n != path_at]
    if not others or _PATH_HEADING.fullmatch(path):  # a title, or the headings
        return False
    is_repeated = (any(below.at(n) == row.at(n) for below in body) for n in others)
    return bool(_FILE_NAME.match(path)) or any(is_repeated)


def _separator(text: str, file: Path) -> str | None:
    """Return the separator that sets a path apart in the most of the first rows."""
    counts = dict.fromkeys(_SEPARATORS, 0)
    for separator in _SEPARATORS:
        if separator == " " and any(counts.values()):
            break
        with suppress(DataError):
            for row in islice(_rows(text, separator, file), _ROWS_SEARCHED):
                counts[separator] += sum(map(bool, row.cells)) > 1 and _names_an_image(row, file)
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _rows(text: str, separator: str, file: Path) -> Iterator[Row]:
    """The rows that are not blank, with the line on which each starts."""
    if separator == " ":
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        yield from (Row(number, _spaced(line)) for number, line in lines if line)
        return
    reader, number = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for raw in reader:
            if any(cells := [re.sub("^“(.*)”$", r"\1", cell.strip()) for cell in raw]):
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{file}, line {number}: {error}. Is a quote not closed?") from None


def _spaced(line: str) -> list[str]:
    """A line as Caffe writes it. The path may hold spaces, and so may a label made of words."""
    if not (found := _SPACED.fullmatch(line)):
        return line.split()
    path, rest = found[1], found[2] or ""
    words = rest.split()
    is_phrase = not any(re.fullmatch(r"[-+\d.,e]+", w) or w.lower() in SPLITS for w in words)
    return [path, rest.strip('"')] if rest and is_phrase else [path, *words]
