"""What a run learns from and is judged on."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from qnet.checkpoint import Checkpoint
from qnet.config import DataConfig
from qnet.data import Dataset, Skipped, Split, open_dataset
from qnet.data.batches import fits_in_memory, is_streamed
from qnet.data.dataset import WHOLE
from qnet.data.division import NO_DIGESTS, Division, divide, find_again, other_data
from qnet.data.fingerprints import Fingerprints
from qnet.data.objects import UserData, is_model_input, read_user_data
from qnet.data.readers import synthetic
from qnet.data.sampling import choose_preprocess
from qnet.data.split import Labels
from qnet.errors import ConfigError, DataError, FileError, QNetError
from qnet.files import expanded
from qnet.images import Preprocess
from qnet.text import listing, plain

Once = Callable[[Callable[[], Any]], Any]  # does a piece of work for all the ranks


@dataclass(frozen=True)
class Task:
    """A run's data, ready to use.

    Attributes:
        classes: The class names, in the order of the labels.
        preprocess: How images become inputs. None for a user's own tensors.
        input_shape: The shape of one input.
        train: The images to train on.
        evaluation: The images to evaluate on.
        evaluation_name: "val"; "test", which no choice may depend on; or "seen" where the data
            has only training images to evaluate on.
        is_streamed: Whether the training images are loaded as they are needed.
        is_user_dataset: Whether they come from a user's `Dataset`, whose items may be random.
        division: The images by content, for the run's checkpoints.
        choices: What was chosen in reading and splitting the data, in a few words each.
    """

    classes: tuple[str, ...]
    preprocess: Preprocess | None
    input_shape: tuple[int, ...]
    train: Split
    evaluation: Split
    evaluation_name: str
    is_streamed: bool
    is_user_dataset: bool = False
    division: Division | None = None
    choices: tuple[str, ...] = ()

    def examples(self, count: int) -> tuple[Any, Any]:
        """Inputs and labels from all over the evaluation split: always the same ones."""
        batches = self.evaluation.spread(count).as_one_batch(self.preprocess)
        return batches[0] if batches else next(self.evaluation.batches(self.preprocess))

    def __str__(self) -> str:
        kept = "streamed" if self.is_streamed else "resident"
        use = "to score" if self.evaluation_name == "seen" else f"for {self.evaluation_name}"
        counts = (
            f"Data: {len(self.train):,} to train on ({kept}) and {len(self.evaluation):,} {use}, "
            f"of shape {'×'.join(map(str, self.input_shape))}, in {len(self.classes):,} classes: "
            f"{listing(self.classes, 10)}"
        )
        inputs = f"Inputs: {self.preprocess or 'floats, as they are'}"
        return ". ".join([counts, *map(plain, self.choices), inputs])


@dataclass(frozen=True)
class History:
    """Where a run's weights come from, if they are not new.

    Attributes:
        preprocess: The preprocessing that they were trained with.
        checkpoint: The checkpoint that holds them, if they are qnet's.
        is_resumed: Whether that is the run's own checkpoint.
        has_met_damage: Whether a damaged image has stopped the run.
    """

    preprocess: Preprocess | None = None
    checkpoint: Checkpoint | None = None
    is_resumed: bool = False
    has_met_damage: bool = False


@dataclass(frozen=True)
class _Sources:
    """The training source and any separate validation set, before anything is held out."""

    classes: tuple[str, ...]
    train: Split
    separate: Split | None
    images: Fingerprints  # of both
    evaluation_name: str
    choices: tuple[str, ...]

    def at(self, positions: Labels) -> Split:
        split = self.train
        if self.separate is not None and positions[0] >= len(split):
            split, positions = self.separate, positions - len(split)
        return split if np.array_equal(positions, np.arange(len(split))) else split[positions]


def load_task(
    config: DataConfig,
    history: History | None = None,
    train_data: Any = None,
    val_data: Any = None,
    once: Once = operator.call,
) -> Task:
    """Open a run's data, split it, and choose its preprocessing.

    Args:
        config: The `data` section.
        history: Where the run's weights come from.
        train_data: A user's `Dataset`, in place of `data.path`.
        val_data: A user's `Dataset`, in place of any other validation images.
        once: Runs the fingerprinting of files, so that one rank can do it for all.
    """
    history = history or History()
    sources = _open(config, history, train_data, val_data, once)
    resumed = history.checkpoint if history.is_resumed else None
    if resumed is None:
        recorded = division = _divide_anew(sources, config, history.checkpoint, once)
        changed = 0
    else:
        recorded = _recorded_division(resumed, sources, config, once)
        has_met_damage = history.has_met_damage or resumed.config.data.skip_corrupt
        division, changed = find_again(recorded, sources.images, len(sources.train), has_met_damage)

    train, evaluation = sources.at(division.train), sources.at(division.evaluation)
    name = sources.evaluation_name if division.is_held_out else "seen"
    task = Task(
        *(sources.classes, None, (), train, evaluation, name),
        is_streamed=True,
        is_user_dataset=train_data is not None,
        division=recorded.also_trained_on(division.trained_on),
        choices=(*sources.choices, *_remarks(division, changed, name)),
    )
    first, other = _a_sample(train), _a_sample(evaluation)
    is_ready = train_data is not None and is_model_input(first)
    is_own = val_data is not None or (train_data is not None and sources.separate is None)
    if (is_own and is_model_input(other)) != is_ready:
        raise DataError("the training and validation data must both be images, or both floats")
    task = (
        _of_tensors(task, config, first.shape, other.shape)
        if is_ready
        else _of_images(task, config, history)
    )
    if resumed is not None:
        _check_same_inputs(resumed, task)
    return task


def division_of(checkpoint: Checkpoint) -> Division | None:
    """Return a run's division. Format 1 did not record it, so it is made again from its data."""
    config = checkpoint.config.data
    if checkpoint.division is not None or not (config.path and expanded(config.path).exists()):
        return checkpoint.division
    try:
        return _as_in_format_1(
            _open(config, History(checkpoint.preprocess, checkpoint, True)), config
        )
    except QNetError:
        return None


def _open(
    config: DataConfig,
    history: History,
    train_data: Any = None,
    val_data: Any = None,
    once: Once = operator.call,
) -> _Sources:
    skipped = Skipped() if config.skip_corrupt else None
    own = None if train_data is None else read_user_data(train_data, "train_data")
    if own is None:
        dataset = _read(config, history)
        classes = _classes(dataset.classes, config)
        if (source := next((n for n in ("train", WHOLE) if n in dataset.splits), None)) is None:
            raise DataError(f"{config.path} holds no training images")
        train = dataset.split_for(classes, source, skipped)
    else:
        dataset = Dataset(own.classes or tuple(map(str, range(1 + own.split.labels.max()))), {})
        classes = _classes(dataset.classes, config)
        train = _labelled(own, classes, skipped)
    choices = [f"Read as: {dataset.description}"] if dataset.description else []

    validation, name, separate = None, "val", None
    if val_data is not None:
        validation = read_user_data(val_data, "val_data")
        if own is not None and not own.classes and not isinstance(config.classes, list):
            validation = replace(validation, classes=())  # Its names have nothing to match.
        separate, how = _labelled(validation, classes, skipped), "val_data"
    elif config.val_path is not None:
        other = open_dataset(config.val_path)
        part = "val" if "val" in other.splits else other.evaluation_name
        separate, name = other.split_for(classes, part, skipped), part if part == "test" else "val"
        how = config.val_path + (f" ({other.description})" if other.description else "")
    elif config.holdout:
        how = f"{config.holdout:,} held out of training"
    elif official := [part for part in ("val", "test") if part in dataset.splits]:
        name = official[0]
        separate, how = dataset.split_for(classes, name, skipped), "the set's own"
    else:
        how = f"{100 * config.val_fraction:g}% of each class, by seed {config.split_seed}"

    parts = [
        replace(user.fingerprints, labels=split.labels)
        if user
        else once(partial(Fingerprints.of, split))
        for split, user in ((train, own), (separate, validation))
        if split is not None
    ]
    images = reduce(operator.add, parts)
    return _Sources(classes, train, separate, images, name, (*choices, f"Split: {how}"))


def _read(config: DataConfig, history: History) -> Dataset:
    if config.path != "synthetic":
        dataset = open_dataset(str(config.path), config.format)
        if dataset.ambiguity and not (config.format or config.classes or history.is_resumed):
            raise DataError(dataset.ambiguity)
        return dataset
    inherited = history.preprocess
    classes = len(config.classes) if isinstance(config.classes, list) else config.classes
    options: dict[str, Any] = {
        "size": config.size or (inherited and inherited.shape[1:]),
        "classes": classes,
    }
    return synthetic.read(**{name: value for name, value in options.items() if value})


def _labelled(data: UserData, classes: tuple[str, ...], skipped: Skipped | None) -> Split:
    """A user's class numbers are positions in `classes`, unless they come with names to match."""
    if data.classes:
        return Dataset(data.classes, {WHOLE: data.split}).split_for(classes, WHOLE, skipped)
    if (largest := data.split.labels.max()) >= len(classes):
        raise DataError(
            f"the data has the class number {largest}, but only {len(classes)} classes. "
            "Set data.classes"
        )
    return replace(data.split, skipped=skipped)


def _classes(found: tuple[str, ...], config: DataConfig) -> tuple[str, ...]:
    given = config.classes
    if isinstance(given, int):
        return found if given == len(found) else tuple(map(str, range(given)))
    if given and len(set(given)) < len(given):
        raise ConfigError("data.classes has a name twice")
    if len(classes := tuple(given or found)) < 2:
        raise DataError(
            f"the data has only the class {classes[0]!r}, and needs at least two. If that folder "
            "holds the classes, add it to data.path"
        )
    return classes


def _divide_anew(
    sources: _Sources, config: DataConfig, start: Checkpoint | None, once: Once
) -> Division:
    before = None if start is None else once(partial(division_of, start))
    earlier = NO_DIGESTS if before is None else before.trained_on
    division = divide(sources.images, len(sources.train), config, earlier)
    if sources.separate is not None and not division.is_held_out:
        others = ", or images that model.init was trained on" if len(earlier) else ""
        raise DataError(
            f"all {len(sources.separate):,} {sources.evaluation_name} images are training images "
            f"or copies of them{others}. Give other ones, or let qnet hold some out: without "
            "data.val_path and val_data, set data.holdout"
        )
    return division


def _recorded_division(
    resumed: Checkpoint, sources: _Sources, config: DataConfig, once: Once
) -> Division:
    if resumed.classes != sources.classes:
        raise other_data(f"the classes were {listing(resumed.classes, 5)}")
    then = resumed.config.data
    has_moved = (then.path, then.val_path) != (config.path, config.val_path)
    found = resumed.division or (once(partial(division_of, resumed)) if has_moved else None)
    return found or _as_in_format_1(sources, config)


def _as_in_format_1(sources: _Sources, config: DataConfig) -> Division:
    return divide(sources.images, len(sources.train), config, keep_copies_together=False)


def _check_same_inputs(resumed: Checkpoint, task: Task) -> None:
    if resumed.input_shape != task.input_shape:
        raise other_data(f"the inputs were {resumed.input_shape} and are {task.input_shape}")
    if resumed.division is None and (count := resumed.training["images"]) != len(task.train):
        raise other_data(
            f"the run had {count:,} training images and has {len(task.train):,}. It began in an "
            "older qnet, so a damaged image must stay (data.skip_corrupt=true passes over it)"
        )


def _remarks(division: Division, changed: int, evaluation_name: str) -> list[str]:
    remarks = {
        "None is held out: all are training images or their copies": evaluation_name == "seen",
        f"Left out of evaluation: {division.copies:,} copies or training images": division.copies,
        f"Damaged, mended or removed since the run began: {changed:,}": changed,
    }
    return [remark for remark, applies in remarks.items() if applies]


def _a_sample(split: Split) -> Any:
    """Return the first sample that can be read."""
    for index in range(len(split)):
        with suppress(DataError, FileError):
            return split.images[index]
    return None


def _of_tensors(
    task: Task, config: DataConfig, shape: tuple[int, ...], other: tuple[int, ...]
) -> Task:
    if config.augment.resized_crop is not None:
        raise ConfigError("data.augment.resized_crop needs images, not float tensors")
    if other != shape:
        raise DataError(f"the training samples are {shape}, but the validation samples {other}")
    return replace(task, input_shape=shape)


def _of_images(task: Task, config: DataConfig, history: History) -> Task:
    train, evaluation = task.train, task.evaluation
    if history.is_resumed and history.preprocess is not None:
        preprocess = history.preprocess
    else:
        preprocess = choose_preprocess(train, config.size, history.preprocess)
    streamed = task.is_user_dataset or is_streamed(train, preprocess, config)
    train = train if streamed else train.loaded(preprocess)
    if fits_in_memory(evaluation, preprocess):
        evaluation = evaluation.loaded(preprocess)
    if not len(train) or not len(evaluation):
        name = task.evaluation_name if len(train) else "training"
        raise DataError(f"none of the {name} images can be read")
    return replace(
        task,
        preprocess=preprocess,
        input_shape=preprocess.shape,
        train=train,
        evaluation=evaluation,
        is_streamed=streamed,
    )
