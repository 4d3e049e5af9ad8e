"""Adding up what steps report, without making any of them wait for the host."""

import math
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from qnet.train.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Tally:
    """Sums over some steps."""

    steps: int = 0
    loss: float = 0.0
    top1: float = 0.0
    top5: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # seconds, for batches
    overflows: int = 0  # steps whose loss overflowed fp16, which are not in the first three sums

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def scalars(self, batch_size: int) -> dict[str, float]:
        counted = self.steps - self.overflows or math.nan
        return {
            "train/loss": self.loss / counted,
            "train/top1": self.top1 / counted,
            "train/top5": self.top5 / counted,
            "train/images_per_second": self.steps * batch_size / self.seconds,
            "train/loader_wait": self.waited / self.seconds,
        }


class Meter:
    """With `skips_overflows`, a step whose loss is not finite is counted apart."""

    def __init__(self, ranks: Ranks, skips_overflows: bool = False) -> None:
        self._ranks, self._skips_overflows = ranks, skips_overflows
        self._overflows = torch.zeros((), dtype=torch.int64, device=ranks.device)
        self._sums = torch.zeros(3, dtype=torch.float64, device=ranks.device)
        self._steps, self._waited, self._start = 0, 0.0, 0.0

    def next_of(self, batches: Iterator[T]) -> T:
        before = time.perf_counter()
        self._start = self._start if self._steps else before
        batch = next(batches)
        self._waited += time.perf_counter() - before
        return batch

    def add(self, figures: Tensor) -> None:
        if self._skips_overflows:
            self._overflows += (overflows := ~figures[0].isfinite())
            figures = figures.masked_fill(overflows, 0)
        self._sums += figures
        self._steps += 1

    def read(self) -> Tally:
        """The steps since the last reading, averaged over the ranks. Waits for the device."""
        if not self._steps:
            return Tally()
        loss, top1, top5 = self._sums.tolist()  # the same on every rank
        own = time.perf_counter() - self._start, self._waited
        seconds, waited = np.mean(self._ranks.gather(own), axis=0).tolist()
        tally = Tally(self._steps, loss, top1, top5, seconds, waited, int(self._overflows))
        self._sums.zero_()
        self._overflows.zero_()
        self._steps, self._waited = 0, 0.0
        return tally
