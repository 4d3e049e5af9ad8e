"""Which folders are classes, which are splits, and which files are their images."""

import os
import unicodedata
from pathlib import Path

import pytest

from qnet.config import DataConfig
from qnet.data import Skipped, open_dataset
from qnet.errors import DataError
from qnet.train.task import load_task
from tests.data.layouts import contents, create
from tests.helpers import photo, write_photos

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

TRAIN = "train/cat train/dog "


def opened(folders):
    """A set with an image in each of these folders."""
    create(*(f"set/{folder}/a.jpg" for folder in folders.split()))
    return open_dataset("set")


def test_images_lie_at_any_depth_among_clutter():
    cafe = unicodedata.normalize("NFD", "café au lait")
    wanted = [f"{cafe}/2024/May/é 1.JPG", "train/a.png", "train/b.webp"]
    clutter = [".DS_Store", "train/._a.png", "train/.cache/c.png", "__MACOSX/train/a.png"]
    clutter += ["train/Thumbs.db", "train/notes.txt", "train/clip.mov", "labels.csv"]
    create(*(f"photos/{name}" for name in wanted + clutter))
    Path("photos/train/circle").symlink_to(".")
    names = ["café au lait", "train", "train"]
    expected = [(f"photos/{path}", name) for path, name in zip(wanted, names, strict=True)]
    assert contents(open_dataset("photos")) == {"all": expected}


@pytest.mark.parametrize(
    ("folders", "splits", "unused"),
    [
        (TRAIN + "test1", "train", "test1/"),
        (TRAIN + "val unlabeled predict", "train", "predict/, unlabeled/, val/"),
        (TRAIN + "test/unknown", "train", "test/"),
        (TRAIN + "val/dog plots .", "train val", "plots/, a.jpg"),
        (TRAIN + "eval/dog val/cat", "train val test", ""),
        (TRAIN + "eval/dog test/cat", "train test", "eval/"),
        ("Train/cat Train/dog Validate/cat Validate/dog", "train val", ""),
        ("TrainingData/cat TrainingData/dog testset/dog", "train test", ""),
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_pred/seg_pred", "train", "seg_pred/"),
        ("cat/train cat/test dog/train dog/test", "train test", ""),
        ("cat/2023 cat/2024 dog dog/more", "all", ""),
    ],
)
def test_splits_are_told_from_classes(folders, splits, unused):
    dataset = opened(folders)
    assert (dataset.classes, set(dataset.splits)) == (("cat", "dog"), set(splits.split()))
    assert (dataset.description.partition("not used: ")[2], dataset.ambiguity) == (unused, "")
    for rows in contents(dataset).values():
        assert all(f"/{name}/" in path for path, name in rows)


@pytest.mark.parametrize(
    "folders",
    [
        "bus car test train",
        "bus train",
        "bus car dev test train",
        "bus car train train/old",
        "bus/images car/images test/images train/images",
        "bullet_train freight_train",
        "bullet_train/old freight_train",
        "test_card test_tube",
    ],
)
def test_classes_may_be_named_like_splits(folders):
    dataset = opened(folders)
    assert set(dataset.classes) == {folder.partition("/")[0] for folder in folders.split()}
    assert (list(dataset.splits), dataset.ambiguity) == (["all"], "")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (TRAIN + "bus", "If they are cat, dog, set data.path=set/train. If they are bus, train,"),
        (TRAIN + "holdout/cat", "If they are cat, dog"),
        ("monday/cat monday/dog tuesday/cat tuesday/dog", "If they are cat, dog"),
        ("train test misc", "If test, train are splits"),
        ("cats_train cats_test dogs_train dogs_test", "are splits"),
        ("images masks", "If `images` holds them all"),
    ],
)
def test_a_layout_with_two_readings_gives_both(folders, message):
    assert message in opened(folders).ambiguity


@pytest.mark.parametrize("inner", [("2023", "2024-05-01"), ("batch1", "batch_2")])
def test_dates_and_numbered_parts_inside_every_class_are_no_classes(inner):
    dataset = opened(" ".join(f"{name}/{part}" for name in ("cat", "dog") for part in inner))
    assert (dataset.classes, dataset.ambiguity) == (("cat", "dog"), "")


def test_a_table_beside_the_folders_must_agree_with_them():
    create("set/one/a.jpg", "set/one/b.jpg", "set/two/c.jpg")
    for table, is_ambiguous in [
        ("file,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat", True),
        ("file,label\none/a.jpg,1\none/b.jpg,1\ntwo/c.jpg,2", False),
        ("file,photographer\na.jpg,Ann\nb.jpg,Bo\nc.jpg,Ann", False),
    ]:
        create(**{"set/labels.csv": table})
        assert ("data.path=set/labels.csv" in open_dataset("set").ambiguity) == is_ambiguous


def test_numbered_parts_beside_any_table_may_be_no_classes():
    assert not opened("skin_part_1 skin_part_2").ambiguity
    create(**{"set/metadata.csv": "image_id,dx,age\na,mole,40"})
    assert "data.path=set/metadata.csv" in open_dataset("set").ambiguity


def test_training_refuses_two_readings_until_one_is_chosen():
    for day in ("monday", "tuesday"):
        write_photos(Path("set", day), count=3)
    with pytest.raises(DataError, match="cannot tell what the classes of set are"):
        load_task(DataConfig(path="set"))
    assert load_task(DataConfig(path="set", format="folders")).classes == ("monday", "tuesday")
    assert load_task(DataConfig(path="set/monday")).classes == ("blue", "green", "red")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test1", "holds test1, train, but no class folders"),
        (TRAIN + "val/Cat", r"lack the class\(es\) Cat"),
        (TRAIN + "test/cats test/dogs", r"lack the class\(es\) cats, dogs"),
        (TRAIN + "val/cat valid/cat", "holds train, val, valid. Choose"),
        ("train/0 train/1 val/00 val/01", "0 and 00 are one number"),
    ],
)
def test_faulty_layouts_are_named(folders, message):
    with pytest.raises(DataError, match=message):
        opened(folders)


def test_a_class_without_images_is_named():
    create("set/train/pink/notes.txt")
    with pytest.raises(DataError, match="set/train/pink holds no images"):
        opened(TRAIN)


def test_roboflows_tables_have_a_column_for_each_class():
    headings = "filename, class, x, y\n"
    tables = {
        "train/_classes.csv": headings + "a.jpg, 0, 1, 0\nb.jpg, 0, 0, 1\nc.jpg, 1, 0, 0\n",
        "valid/_classes.csv": headings + "a.jpg, 0, 0, 1\n",
        "README.roboflow.txt": "Exported",
    }
    create("train/a.jpg", "train/b.jpg", "train/c.jpg", "valid/a.jpg", **tables)
    train = [("train/a.jpg", "x"), ("train/b.jpg", "y"), ("train/c.jpg", "class")]
    assert contents(open_dataset(".")) == {"train": train, "val": [("valid/a.jpg", "y")]}
    assert contents(open_dataset("train")) == {"all": train}


def test_tiny_imagenet_lists_its_validation_images():
    texts = {
        "val/val_annotations.txt": "val_0.JPEG\tn2\t0\t32\t44\t62\n",
        "train/n1/n1_boxes.txt": "n1_0.JPEG\t0\t10\t63\t58\n",
        "wnids.txt": "n1\nn2\n",
    }
    train = [(f"train/{name}/images/{name}_0.JPEG", name) for name in ("n1", "n2")]
    create(*dict(train), "val/images/val_0.JPEG", "test/images/test_0.JPEG", **texts)
    val = [("val/images/val_0.JPEG", "n2")]
    assert contents(open_dataset(".")) == {"train": train, "val": val}
    for path in ("val", "val/val_annotations.txt"):
        assert list(contents(open_dataset(path)).values()) == [val]


@pytest.mark.parametrize("name", ["phone.HEIC", "camera.orf", "scan.dcm"])
def test_a_picture_that_cannot_be_read_is_never_lost_silently(name):
    create(f"set/train/cat/{name}", "set/train/cat/a.CR2")  # The second is a.jpg once more.
    dataset, skipped = opened(TRAIN + "val/cat"), Skipped()
    with pytest.raises(DataError, match=f"cat/{name} is in a format that cannot be read"):
        dataset.split_for(dataset.classes, "train")
    assert (len(dataset.split_for(dataset.classes, "train", skipped)), len(skipped)) == (2, 1)
    assert len(dataset.split_for(dataset.classes, "val")) == 1


def test_a_class_of_unreadable_pictures_alone_does_not_vanish():
    create("set/fox/a.heic")
    with pytest.raises(DataError, match=r"set/fox/a\.heic.* cannot be read"):
        opened("cat dog")


def test_an_image_is_known_by_its_header_if_not_by_its_name():
    create("set/cat/a.jpg", "set/dog/LICENSE")
    for name, format in [("download", "JPEG"), ("b.jpg_large", "JPEG"), ("c.tga", "TGA")]:
        photo(0, 0).save(f"set/dog/{name}", format)
    assert open_dataset("set").splits["all"].labels.tolist() == [0, 1, 1, 1]


def test_a_class_folder_whose_name_is_not_text_gets_a_name_that_is():
    assert opened(os.fsdecode(b"blue caf\xe9")).classes == ("blue", r"caf\xe9")


def test_a_built_in_name_never_hides_a_set_of_that_name():
    create("digits/tensorboard/events")
    assert len(open_dataset("digits").classes) == 10
    create("digits/tensorboard/a.png")
    with pytest.raises(DataError, match=r"both a built-in set and a folder here. Write \./digits"):
        open_dataset("digits")
    assert open_dataset("./digits").classes == ("tensorboard",)
