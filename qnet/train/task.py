"""What a run learns from and is judged on."""

from dataclasses import dataclass, replace
from typing import Any

from qnet.config import DataConfig
from qnet.data import Dataset, Skipped, Split, open_dataset
from qnet.data.batches import fits_in_memory, is_streamed
from qnet.data.dataset import WHOLE
from qnet.data.objects import as_split, class_names, is_model_input
from qnet.data.readers import synthetic
from qnet.data.sampling import default_preprocess
from qnet.errors import ConfigError, DataError
from qnet.images import Preprocess
from qnet.text import listing


@dataclass(frozen=True)
class Task:
    classes: tuple[str, ...]
    preprocess: Preprocess | None  # None for a user's own tensors
    input_shape: tuple[int, ...]
    train: Split
    evaluation: Split
    evaluation_name: str  # "test", which no choice may depend on, or "val"
    is_streamed: bool
    is_user_dataset: bool = False

    def examples(self, count: int) -> tuple[Any, Any]:
        """Inputs and labels from all over the evaluation split: always the same ones."""
        batches = self.evaluation.spread(count).as_one_batch(self.preprocess)
        return batches[0] if batches else next(self.evaluation.batches(self.preprocess))

    def __str__(self) -> str:
        kept = "streamed" if self.is_streamed else "resident"
        return (
            f"Data: {len(self.train):,} to train on ({kept}) and {len(self.evaluation):,} for "
            f"{self.evaluation_name}, of shape {'×'.join(map(str, self.input_shape))}, in "
            f"{len(self.classes):,} classes: {listing(self.classes, 10)}"
        )


def load_task(
    config: DataConfig,
    inherited: Preprocess | None = None,
    train_data: Any = None,
    val_data: Any = None,
) -> Task:
    """`inherited` is the preprocessing of the weights that the run starts from."""
    dataset = _open(config, inherited) if train_data is None else _own(train_data)
    classes = _classes(dataset, config)
    train, evaluation, name = _divide(dataset, classes, config, val_data)
    if config.per_class is not None:
        train = train.first_of_each_class(config.per_class)
    skipped = Skipped() if config.skip_corrupt else None
    train, evaluation = (replace(split, skipped=skipped) for split in (train, evaluation))

    is_ready = train_data is not None and is_model_input(train.images[0])
    if val_data is not None and is_model_input(evaluation.images[0]) != is_ready:
        raise DataError("the training and validation data must both be images, or both floats")
    if is_ready:
        if config.augment.resized_crop is not None:
            raise ConfigError("data.augment.resized_crop needs images, not float tensors")
        if (other := evaluation.images[0].shape) != (shape := train.images[0].shape):
            raise DataError(f"the training samples are {shape}, but the validation samples {other}")
        return Task(classes, None, shape, train, evaluation, name, True, True)

    preprocess = inherited or default_preprocess(train)
    if config.size is not None:
        resize = config.size * preprocess.resize // preprocess.crop
        preprocess = replace(preprocess, resize=resize, crop=config.size)
    streamed = train_data is not None or is_streamed(train, preprocess, config)
    train = train if streamed else train.loaded(preprocess)
    if fits_in_memory(evaluation, preprocess):
        evaluation = evaluation.loaded(preprocess)
    if not len(train) or not len(evaluation):
        raise DataError(f"none of the {name if len(train) else 'training'} images can be read")
    is_own = train_data is not None
    return Task(classes, preprocess, preprocess.shape, train, evaluation, name, streamed, is_own)


def _open(config: DataConfig, inherited: Preprocess | None) -> Dataset:
    if config.path != "synthetic":
        return open_dataset(str(config.path), config.format)
    classes = len(config.classes) if isinstance(config.classes, list) else config.classes
    options = {"size": config.size or (inherited and inherited.crop), "classes": classes}
    return synthetic.read(**{name: value for name, value in options.items() if value})


def _own(train_data: Any) -> Dataset:
    split = as_split(train_data, "train_data")
    names = class_names(train_data) or tuple(map(str, range(1 + split.labels.max())))
    _check_numbers(split, names)
    return Dataset(names, {"train": split})


def _check_numbers(split: Split, names: tuple[str, ...]) -> None:
    if split.labels.max() >= len(names):
        raise DataError(
            f"the data has the class number {split.labels.max()}, but only {len(names)} classes. "
            "Set data.classes"
        )


def _classes(dataset: Dataset, config: DataConfig) -> tuple[str, ...]:
    given = config.classes
    if isinstance(given, int):
        is_right = given == len(dataset.classes)
        return dataset.classes if is_right else tuple(map(str, range(given)))
    if given and len(set(given)) < len(given):
        raise ConfigError("data.classes has a name twice")
    if len(classes := tuple(given or dataset.classes)) < 2:
        raise DataError(
            f"the data has only the class {classes[0]!r}, and needs at least two. If that folder "
            "holds the classes, add it to data.path"
        )
    return classes


def _divide(
    dataset: Dataset, classes: tuple[str, ...], config: DataConfig, val_data: Any
) -> tuple[Split, Split, str]:
    source = next((name for name in ("train", WHOLE) if name in dataset.splits), None)
    if source is None:
        raise DataError(f"{config.path} holds no training images")
    train = dataset.split_for(classes, source)
    if val_data is not None:
        validation = as_split(val_data, "val_data")
        names = class_names(val_data) or classes
        _check_numbers(validation, names)
        return train, Dataset(names, {"val": validation}).split_for(classes), "val"
    if config.val_path is not None:
        other = open_dataset(config.val_path)
        name = "val" if "val" in other.splits else other.evaluation_name
        return train, other.split_for(classes, name), "test" if name == "test" else "val"
    if config.holdout:
        return *train.divide(config.holdout), "val"
    for name in ("val", "test"):
        if name in dataset.splits:
            return train, dataset.split_for(classes, name), name
    return *train.divide_each_class(config.val_fraction, config.split_seed), "val"
