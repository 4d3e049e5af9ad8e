"""Writing to TensorBoard. A failure there costs the curves, never the run."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from qnet.config import Config
from qnet.errors import QNetWarning
from qnet.text import plain

_HISTOGRAM_SAMPLE = 20_000
_METRICS = ("val/top1", "test/top1", "train/loss")
_SUFFIX = ".qnet-events"  # tells these files from those of a user's own writer


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Points after `first_step`, from a run that was cut off, are dropped from the curves."""
        self._folder = folder
        self._writer: Any = None
        with self._guarded():
            # TensorBoard keeps the first hyperparameters that it reads, even a false start's.
            for stale in folder.glob(f"*{_SUFFIX}") if first_step == 0 else ():
                stale.unlink()
            self._writer = SummaryWriter(folder, purge_step=first_step + 1, filename_suffix=_SUFFIX)

    def describe(self, config: Config) -> None:
        """Fill in the HParams tab from the run's own file, where `add_hparams` would add a run."""
        if self._writer is None:
            return
        with self._guarded():
            columns, _, _ = hparams(dict(_cells(Config())), dict.fromkeys(_METRICS))
            _, values, _ = hparams(dict(_cells(config)), dict.fromkeys(_METRICS))
            for summary in (columns, values):
                self._writer.file_writer.add_summary(summary)
            self._writer.flush()

    def write(self, step: int, values: Mapping[str, float | Tensor | Image.Image]) -> None:
        """Numbers become curves, tensors histograms."""
        if (writer := self._writer) is None:
            return
        with self._guarded():
            for tag, value in values.items():
                if isinstance(value, Image.Image):
                    writer.add_image(plain(tag), np.asarray(value), step, dataformats="HWC")
                elif isinstance(value, Tensor):
                    writer.add_histogram(plain(tag), _sample(value), step, bins=64)
                else:
                    writer.add_scalar(plain(tag), value, step)
            writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):  # Each write was flushed, or has warned.
                writer.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # With TensorFlow installed, a full disk is no OSError.
            self.close()
            message = f"cannot write to {self._folder}, so the curves stop here: {error}"
            warnings.warn(message, QNetWarning, stacklevel=1)


def _cells(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, float | str]]:
    """TensorBoard takes any one run's columns for all, so keys and types are the same in each."""
    for name, value in section.model_dump(mode="json").items():
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from _cells(inner, f"{prefix}{name}.")
        elif type(type(section).model_fields[name].default) in (int, float):
            yield prefix + name, value
        elif prefix + name != "run.dir":
            yield prefix + name, plain(str(value))


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.detach().flatten()
    if len(values) <= _HISTOGRAM_SAMPLE:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=_HISTOGRAM_SAMPLE)]
