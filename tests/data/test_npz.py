"""Which arrays of an archive are the images, the labels and the class names."""

import numpy as np
import pytest

from qnet.data import open_dataset
from qnet.errors import DataError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 6, 3), np.uint8)
LABELS, OTHER = np.arange(6) % 3, np.arange(6) // 3
NAMES = np.array(["ant", "bée", "cat"])


@pytest.fixture
def archive(tmp_path):
    def save_and_open(arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return open_dataset(tmp_path / "set.npz")

    return save_and_open


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("x", "y", "others"),
    [
        ("images", "labels", {"coarse_labels": OTHER, "image_masks": IMAGES[..., 0] // 128}),
        ("images", "labels", {"labels2": OTHER, "image_ids": OTHER, "label_names": NAMES[LABELS]}),
        ("X_train", "Y_train", {"y_train_coarse": OTHER, "x_train_mean": IMAGES[0]}),
        ("trainX", "trainY", {"notes": np.array([{}], object)}),
        ("image_data", "label_data", {"image_names": NAMES[OTHER]}),
        ("data", "fine_labels", {"fine_label_names": NAMES}),
    ],
)
def test_the_exact_name_wins_in_any_order(archive, x, y, others, order):
    dataset = archive(dict([(x, IMAGES), (y, LABELS), *others.items()][::order]))
    (split,) = dataset.splits.values()
    assert np.array_equal(split.images, IMAGES)
    assert np.array_equal(split.labels, LABELS)
    assert dataset.description == f"arrays {x}, {y}"


@pytest.mark.parametrize("key", ["classes", "class_names", "label_names", "target_names"])
def test_class_names(archive, key):
    dataset = archive({"x": IMAGES, "y": LABELS, key: np.char.encode(NAMES, "utf-8")})
    assert dataset.classes == tuple(NAMES)
    assert np.array_equal(dataset.splits["all"].labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"fine_labels": LABELS, "coarse_labels": OTHER}, "fine_labels and coarse_labels could"),
        ({"labels": LABELS, "targets": OTHER}, "labels and targets could each be the labels"),
        ({"images": IMAGES, "y": LABELS}, "x and images could each be the images"),
        ({"y": LABELS, "classes": NAMES, "label_names": NAMES[::-1]}, "classes and .*label_names"),
        ({"x": np.where(IMAGES, IMAGES, np.nan), "y": LABELS}, "x must hold pixels"),
        ({"y": LABELS + 1, "label_names": NAMES}, "label_names holds .* counted from 0"),
        ({"label_names": NAMES}, "holds x, label_names. Expected"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_by_name(archive, arrays, message):
    with pytest.raises(DataError, match=message):
        archive({"x": IMAGES} | arrays)
