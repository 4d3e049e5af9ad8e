"""Choosing a table's columns for the path, the label and the split."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from qnet.data.readers.cells import Row, Sheet, as_label, is_path
from qnet.data.readers.naming import SPLITS
from qnet.errors import DataError
from qnet.text import listing

# Headings in lower case, without punctuation. An earlier group wins over a later one.
_PATH_HEADINGS = ("path", "file", "filename", "filepath", "image", "imagepath", "img", "imgpath")
_LABEL_HEADINGS = (
    ("label", "class"),
    ("classname", "category", "target", "labels", "labelname", "classes"),
    ("species", "breed", "diagnosis"),
    ("classid", "labelid", "categoryid", "classindex", "labelindex"),
)
_NEVER_LABELS = re.compile("id|index|idx|unnamed0|imageid|width|height|[xy](min|max)")


@dataclass(frozen=True)
class Columns:
    """Positions in a sheet. Several `labels` are one-hot: a column for each class."""

    sheet: Sheet
    path: int
    labels: list[int]
    split: int | None

    def label_of(self, row: Row) -> str:
        if len(self.labels) == 1:
            return as_label(row.at(self.labels[0]))
        marked = [self.sheet.headings[n] for n in self.labels if _is_marked(row.at(n))]
        if len(marked) > 1:
            raise DataError(
                f"{self.sheet.place(row)} has several labels: {listing(marked, 5)}. qnet needs one "
                "class for each image"
            )
        return marked[0] if marked else ""

    @property
    def are_labels_certain(self) -> bool:
        """False if the labels' column was chosen only because there is no other."""
        if len(self.labels) > 1 or len(self.sheet.headings) <= self.labels[0]:
            return True
        return has_label_heading(self.sheet)

    def __str__(self) -> str:
        labels = "one-hot columns" if len(self.labels) > 1 else _named(self.sheet, self.labels)
        splits = "" if self.split is None else f", splits in {_named(self.sheet, [self.split])}"
        return f"paths in {_named(self.sheet, [self.path])}, labels in {labels}{splits}"


def choose_columns(sheet: Sheet, locate: Callable[[str], str | None]) -> Columns:
    """Choose the columns by their headings, or else by what their rows hold.

    Args:
        sheet: The table.
        locate: Gives the file that a cell names, if there is one.
    """
    sheet = sheet._replace(headings=sheet.headings or _published_headings(sheet))
    width = max(len(sheet.headings), len(sheet.rows[0].cells))
    keys = list(map(_key, sheet.headings))
    free = dict(enumerate(keys + [""] * (width - len(keys))))
    counts = {n: sum(is_path(row.at(n), sheet.file) for row in sheet.sample) for n in free}
    paths = {n: free.pop(n) for n, count in counts.items() if 2 * count > max(counts.values())}
    split = _split_column(sheet, free)
    free = {n: key for n, key in free.items() if n != split}
    return Columns(sheet, _path_column(sheet, paths, locate), _label_columns(sheet, free), split)


def has_label_heading(sheet: Sheet) -> bool:
    return any(_key(heading) in names for heading in sheet.headings for names in _LABEL_HEADINGS)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _published_headings(sheet: Sheet) -> list[str]:
    """Return the headings of a file that has none, if its name shows its layout."""
    width = len(sheet.rows[0].cells)
    if (sheet.file.name, width) == ("val_annotations.txt", 6):  # Tiny ImageNet
        return ["file", "class", "xmin", "ymin", "xmax", "ymax"]
    return ["index", "label", "path"] if (sheet.file.suffix, width) == (".lst", 3) else []  # MXNet


def _path_column(sheet: Sheet, paths: dict[int, str], locate: Callable[[str], str | None]) -> int:
    files = {n: locate(sheet.sample[0].at(n)) for n in paths}
    found = [n for n in paths if files[n]] or list(paths)
    named = [n for n in found if paths[n] in _PATH_HEADINGS] or found
    if len({files[n] for n in named}) != 1:
        raise DataError(
            f"{sheet.file}: cannot tell which of {_named(sheet, named)} has the images. Head only "
            "that one `path`"
        )
    return named[0]


def _split_column(sheet: Sheet, free: dict[int, str]) -> int | None:
    found = [n for n, key in free.items() if key == "split"] or [
        n
        for n, key in free.items()
        if key not in _LABEL_HEADINGS[0] + _LABEL_HEADINGS[1]
        and 2 * sum(row.at(n).lower() in SPLITS for row in sheet.rows) > len(sheet.rows)
        and (key or len(free) > 1)
    ]
    if len(found) > 1:
        raise DataError(
            f"{sheet.file}: cannot tell which of {_named(sheet, found)} has the split. Head only "
            "that one `split`"
        )
    return found[0] if found else None


def _label_columns(sheet: Sheet, free: dict[int, str]) -> list[int]:
    filled = [n for n in free if any(row.at(n) for row in sheet.rows)]
    headed = [n for n in filled if free[n]]
    if sheet.file.name == "_classes.csv" and _are_one_hot(sheet, headed):  # Roboflow
        return headed
    for names in _LABEL_HEADINGS:
        if candidates := [n for name in names for n in free if free[n] == name]:
            if _say_the_same(sheet, candidates):
                return candidates[:1]
            break
    else:
        candidates = [n for n in headed or filled if not _NEVER_LABELS.fullmatch(free[n])]
        if _are_one_hot(sheet, candidates):
            return candidates
        if {"x", "y"} <= set(free.values()):
            candidates = [n for n in candidates if free[n] not in ("x", "y", "w", "h")]
        if len(candidates) == 1:
            return candidates
    among = f"of {_named(sheet, candidates)}" if candidates else "column"
    raise DataError(
        f"{sheet.file}: cannot tell which {among} has the label. Head only that one `label`"
    )


def _say_the_same(sheet: Sheet, columns: list[int]) -> bool:
    """Whether they group the rows alike, as the names and the numbers of the classes do."""
    together = {tuple(map(row.at, columns)) for row in sheet.rows}
    return all(len(set(values)) == len(together) for values in zip(*together, strict=True))


def _are_one_hot(sheet: Sheet, columns: list[int]) -> bool:
    if len(columns) < 2 or len(sheet.headings) <= max(columns):
        return False
    cells = {row.at(n) for row in sheet.rows for n in columns}
    return all(_is_marked(cell) or as_label(cell).lower() in ("0", "false", "") for cell in cells)


def _is_marked(cell: str) -> bool:
    return cell != "0" and as_label(cell).lower() in ("1", "true")


def _named(sheet: Sheet, columns: list[int]) -> str:
    headings = dict(enumerate(sheet.headings))
    return listing([f"`{headings[n]}`" if headings.get(n) else f"column {n + 1}" for n in columns])
