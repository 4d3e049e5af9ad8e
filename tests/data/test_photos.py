"""From folders of photos to the splits and pixels that a run trains on."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qnet import Preprocess
from qnet.config import DataConfig
from qnet.errors import DataError
from qnet.images import decode
from qnet.train.task import load_task
from tests.helpers import write_photos

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def task(**options):
    return load_task(DataConfig(path="photos", **options))


@pytest.mark.parametrize(
    ("folder", "name"), [("val", "val"), ("Valid", "val"), ("test_set", "test")]
)
def test_a_split_that_lacks_a_class_keeps_the_training_labels(folder, name):
    write_photos(Path("photos/train"), count=2)
    write_photos(Path("photos", folder), ("red",), count=2)
    for found in (task(), task(val_path=f"photos/{folder}")):
        assert found.classes == ("blue", "green", "red")
        assert found.evaluation.labels.tolist() == [2, 2]
    assert task().evaluation_name == name


def test_without_splits_each_class_is_divided_by_a_seed():
    write_photos(Path("photos"))
    for number in range(1, 10):
        Path(f"photos/blue/{number}.jpg").unlink()
    first, again, other = task(), task(), task(split_seed=1)
    assert np.bincount(first.train.labels).tolist() == [1, 8, 8]
    assert np.array_equal(first.evaluation.images, again.evaluation.images)
    assert not np.array_equal(first.evaluation.images, other.evaluation.images)
    assert task(classes=["red", "green", "blue", "pink"]).train.labels[0] == 2


def test_what_is_transparent_turns_white():
    ink = np.zeros((2, 2, 4), np.uint8)
    ink[0, 0, 3] = 255
    Image.fromarray(ink).save("ink.png")
    assert np.asarray(decode("ink.png", "L")).tolist() == [[0, 255], [255, 255]]


def test_awkward_images_load_alike_resident_and_streamed(test_data):
    for name in ("a", "b"):
        shutil.copytree(test_data / "images", Path("photos", name))
        Image.fromarray(np.full((300, 400), 0x8000, np.uint16)).save(f"photos/{name}/deep.png")
    resident, streamed = task(size=32), task(size=32, stream=True)
    assert (resident.is_streamed, streamed.is_streamed) == (False, True)
    x, y = (next(found.train.batches(found.preprocess))[0] for found in (resident, streamed))
    assert x.shape == (16, 3, 32, 32)
    assert np.array_equal(x, y)


@pytest.mark.parametrize("side", [9000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    Path("huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT")
    with pytest.raises(DataError, match=r"huge\.png has more than the limit of 80,000,000 pixels"):
        Preprocess(resize=8, crop=8, mean=[0] * 3, std=[1] * 3)(["huge.png"])


def test_a_thread_of_an_image_is_cut_before_it_is_enlarged():
    thread = np.zeros((1, 1_000_001), np.uint8)
    thread[0, 499_998:500_003] = 200
    pixels = Preprocess(mode="L", resize=256, crop=224, mean=[0], std=[1]).pixels([thread])
    assert np.unique(pixels).tolist() == [200]
