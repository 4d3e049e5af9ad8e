"""Data sets whose images are files: which files are images, and keeping millions of paths."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, UnidentifiedImageError

from qnet.data.dataset import Dataset
from qnet.data.split import Stored
from qnet.errors import DataError
from qnet.images import SUFFIXES, UNREADABLE
from qnet.text import listing

_NOTES = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".xmp", ".aae")  # never worth opening
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "TGA", "PCX", "PSD")


@dataclass
class LabelledFiles:
    """The picture files of one split, with their labels."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # from path to label

    def add(self, path: str, label: str) -> None:
        if path.lower().endswith(UNREADABLE):
            self.unreadable[path] = label
        else:
            self.paths.append(path)
            self.labels.append(label)


def as_dataset(splits: Mapping[str, LabelledFiles], description: str) -> Dataset:
    for files in splits.values():
        present = set(files.labels)
        if lost := [path for path, label in files.unreadable.items() if label not in present]:
            raise DataError(
                f"{listing(lost, 3)} cannot be read, and their class has no other images. Convert "
                "them to JPEG or PNG"
            )
    labelled = {name: (image_files(files.paths), files.labels) for name, files in splits.items()}
    unreadable = {name: list(files.unreadable) for name, files in splits.items()}
    return replace(Dataset.from_labels(labelled, description), unreadable=unreadable)


def is_picture(path: str) -> bool:
    """Whether a file is a picture, readable or not: by its suffix, or else by its header."""
    if path.lower().endswith(SUFFIXES + UNREADABLE):
        return True
    if path.lower().endswith(_NOTES) or not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        Image.open(path, formats=_FORMATS).close()
    except UnidentifiedImageError:
        return False
    except Exception:  # It is damaged or huge, which decoding it will report.
        return True
    return True


class _Paths:
    """All in one buffer. Workers would slowly copy a list, by touching its reference counts."""

    def __init__(self, paths: Iterable[str]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._text, self.ends = b"".join(encoded), np.cumsum([0, *map(len, encoded)])

    def __call__(self, index: int) -> str:
        return os.fsdecode(self._text[self.ends[index] : self.ends[index + 1]])


def image_files(paths: Iterable[str]) -> Stored:
    table = _Paths(paths)
    return Stored(table, np.arange(len(table.ends) - 1))
