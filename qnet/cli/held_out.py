"""Leaving a model's training images out of the data that a command scores it on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from qnet.data import Split
from qnet.data.dataset import WHOLE
from qnet.data.fingerprints import TRAINED_ON, Digests, Fingerprints
from qnet.errors import FormatError
from qnet.files import expanded, reading
from qnet.graph import is_checkpoint


class HeldOut(NamedTuple):
    """The images to score, the split's name to report, and a sentence on what was left out."""

    split: Split
    name: str
    remark: str


def held_out(split: Split, name: str, model: Path) -> HeldOut:
    """Return a split without the model's training images and their copies.

    If nothing else is in it, it is returned whole, under the name "train".

    Args:
        split: The images that the user asked for.
        name: Their split's name.
        model: A checkpoint, or a packed model. That is known by the record in its run folder.
    """
    if (trained_on := _trained_on(model)) is None:
        remark = (
            "The data has no splits, and this model has no record of its training images, so the "
            "accuracy may include some. Score the run's checkpoint to leave them out"
        )
        return HeldOut(split, name, remark if name == WHOLE else "")
    is_seen = Fingerprints.of(split).are_among(trained_on)
    if is_seen.all():
        remark = f"All {len(split):,} images were trained on, so this is not held-out accuracy"
        return HeldOut(split, "train", remark)
    if not is_seen.any():
        return HeldOut(split, name, "")
    remark = (
        f"Left out {is_seen.sum():,} of {len(split):,} images: they, or copies, were trained on"
    )
    return HeldOut(split[np.flatnonzero(~is_seen)], "held out" if name == WHOLE else name, remark)


def _trained_on(model: Path) -> Digests | None:
    if is_checkpoint(model):
        from qnet.checkpoint import Checkpoint

        checkpoint = Checkpoint.load(model)
        if (division := checkpoint.division) is None:
            from qnet.train.task import division_of  # slow to import

            division = division_of(checkpoint)
        return None if division is None else division.trained_on
    if not (record := expanded(model).resolve().with_name(TRAINED_ON)).is_file():
        return None
    try:
        with reading(record):
            return np.load(record)
    except (ValueError, EOFError):
        raise FormatError(f"{record} is damaged. Delete it, or use the checkpoint") from None
