"""The same pictures and labels give the same training set, however they are stored."""

import csv
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qnet.config import DataConfig
from qnet.train.task import load_task
from tests.helpers import encoded, record

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

NAMES = ["cat", "crème brûlée", "bus, red", "test tube", "猫", "x", "label", "Ankle boot"]
SPLIT_NAMES = [("train", "val"), ("Train", "Validate"), ("training_set", "valid")]
DEPTHS = {
    "8 bits": lambda x: x,
    "8 of 16 bits": lambda x: x.astype(np.uint16),
    "12 of 16 bits": lambda x: x.astype(np.uint16) * 16 + x // 16,
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "int32": lambda x: x.astype(np.int32),
    "floats to 1": lambda x: x / np.float32(255),
    "floats to 255": lambda x: x.astype(np.float32),
}


class Set:
    """Random pictures of one shape, with a method that stores them for each layout.

    Each method returns `data.path`. Classes are numbers in layouts that hold no names.
    """

    def __init__(self, seed, is_grey, depth):
        self.random = random = np.random.default_rng(seed)
        self.classes = sorted(map(str, random.choice(NAMES, random.integers(2, 5), replace=False)))
        self.deepen, self.splits = DEPTHS[depth], {}
        shape = (*random.integers(5, 25, 2), *([] if is_grey else [3]))
        for name, count in zip(self.pick(SPLIT_NAMES), (12, 5), strict=True):
            labels = random.permutation(count) % len(self.classes)
            self.splits[name] = random.integers(0, 256, (count, *shape), np.uint8), labels
        formats = {"uint8": ["png", "bmp", "tiff"], "uint16": ["png", "tiff"]}
        self.format = self.pick(formats.get(self.deepen(np.uint8([0])).dtype.name, ["tiff"]))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def files(self, pattern):
        """Save each picture under such a path. Returns each one's split, path and label."""
        rows = []
        for split, (images, labels) in self.splits.items():
            for n, (image, label) in enumerate(zip(images, labels, strict=True)):
                name = pattern.format(split=split, name=self.classes[label], n=n)
                path = Path(f"{name}.{self.format}")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(self.deepen(image)).save(path)
                rows.append((split, path, label))
        return rows

    def write_table(self, path, rows):
        order = self.random.permutation(len(rows[0]))
        with Path(path).open("w", encoding=self.pick(["utf-8", "utf-8-sig", "utf-16"])) as file:
            table = csv.writer(file, delimiter=self.pick(",;\t"))
            table.writerows([row[column] for column in order] for row in rows)

    def class_folders(self):
        self.files(self.pick(["set/{split}/{name}/{n}", "set/{split}/{split}/{name}/2024/{n}"]))
        return "set"

    def splits_inside_classes(self):
        self.files("set/{name}/{split}/{n}")
        return "set"

    def one_table(self):
        first = next(iter(self.splits))
        rows = [
            (path, 3, 4, self.classes[label], "train" if split == first else "val")
            for split, path, label in self.files("images/{split} {n}")
        ]
        heading = self.pick(["label", "Class", "breed", "kind"])
        self.write_table("labels.csv", [("file", "x", "y", heading, "split"), *rows])
        return "labels.csv"

    def table_for_each_split(self):
        files = self.files("set/{split}/{n}")
        for split in self.splits:
            rows = [(path.name, self.classes[n]) for own, path, n in files if own == split]
            self.write_table(f"set/{split}.csv", self.pick([[], [("path", "label")]]) + rows)
        return "set"

    def roboflow(self):
        files, one_hot = self.files("set/{split}/{n}"), np.eye(len(self.classes), dtype=int)
        for split in self.splits:
            rows = [(path.name, *one_hot[n]) for own, path, n in files if own == split]
            self.write_table(f"set/{split}/_classes.csv", [("filename", *self.classes), *rows])
        return "set"

    def caffe(self):
        files = self.files("{split}/photo {n}")
        for split in self.splits:
            lines = (f"{path.name} {label}\n" for own, path, label in files if own == split)
            Path(f"{split}.txt").write_text("".join(lines))
        return "."

    def recordio(self):
        for split, (images, labels) in self.splits.items():
            contents = (encoded(Image.fromarray(self.deepen(x)), self.format) for x in images)
            Path(f"{split}.rec").write_bytes(b"".join(map(record, contents, labels)))
        return "."

    def npz(self):
        arrays, is_channels_first = {"classes": self.classes}, self.pick([False, True])
        for split, (images, labels) in zip(("train", "val"), self.splits.values(), strict=True):
            x = np.moveaxis(images, 3, 1) if is_channels_first and images.ndim == 4 else images
            arrays |= {f"x_{split}": self.deepen(x), f"y_{split}": labels}
        np.savez("set.npz", **arrays)
        return "set.npz"

    def idx(self):
        for split, (images, labels) in self.splits.items():
            for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
                head = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
                Path(f"{split}-{kind}-ubyte").write_bytes(head + array.tobytes())
        return "."


FILES = [
    *(Set.class_folders, Set.splits_inside_classes, Set.one_table, Set.table_for_each_split),
    *(Set.roboflow, Set.caffe, Set.recordio),
]
CASES = [  # Pillow writes colour only in 8 bits.
    *((layout, True, depth) for layout in [*FILES, Set.npz] for depth in DEPTHS),
    *((layout, False, "8 bits") for layout in FILES * 2),
    *((Set.npz, False, depth) for depth in DEPTHS),
    (Set.idx, True, "8 bits"),
]


def pairs(images, labels):
    return sorted((image.tobytes(), int(n)) for image, n in zip(images, labels, strict=True))


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_layout_depth_and_shape_change_nothing(seed):
    layout, is_grey, depth = CASES[seed % len(CASES)]
    truth = Set(seed, is_grey, depth)
    task = load_task(DataConfig(path=layout(truth)))
    train, val = truth.splits.values()

    has_names = layout not in (Set.caffe, Set.recordio, Set.idx)
    assert list(task.classes) == [n if has_names else str(i) for i, n in enumerate(truth.classes)]
    assert task.input_shape == (1 if is_grey else 3, *train[0].shape[1:3])
    for split, expected in ((task.train, train), (task.evaluation, val)):
        loaded = split.loaded(task.preprocess)
        assert pairs(loaded.images, loaded.labels) == pairs(*expected)
    pixels = train[0].reshape(-1, task.input_shape[0])
    assert task.preprocess.mean == pytest.approx(pixels.mean(axis=0), abs=0.01)
    assert task.preprocess.std == pytest.approx(pixels.std(axis=0), abs=0.01)
