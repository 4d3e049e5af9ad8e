"""The launch shape of the kernels that walk a tensor as cuda/rows.cuh describes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnet.gpu.context import multiprocessors
from qnet.gpu.kernels.common import THREADS, c_type, ceil_div, shipped_kernel
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.memory import default_pool

THREAD_CHANNELS = 8
_MOST_LANES = 8  # A block's share of a row fills a cache line.
_RESIDENT_BLOCKS = 2
_FEWEST_ROWS = 4  # that a thread should get


def row_kernels(
    file: str,
    dtype: torch.dtype,
    signatures: Mapping[str, Mapping[str, Parameter]],
    **constants: Any,
) -> dict[str, Kernel]:
    size: dict[str, Parameter] = {"count": np.int64, "channels": np.int32}
    constants["ELEMENT"] = c_type(dtype)
    return {
        name: shipped_kernel(file, name, {**size, **parameters}, constants)
        for name, parameters in signatures.items()
    }


class Rows:
    """For tensors with the shape of `model`, whose channels are a multiple of `THREAD_CHANNELS`."""

    def __init__(self, model: Tensor) -> None:
        self.device, self.channels = model.device, model.shape[1]
        self.count = model.numel() // self.channels
        lanes = math.gcd(self.channels // THREAD_CHANNELS, _MOST_LANES)
        tiles = self.channels // THREAD_CHANNELS // lanes
        room = max(1, _RESIDENT_BLOCKS * multiprocessors(self.device) // tiles)
        self._threads = lanes, THREADS // lanes
        self._blocks = tiles, min(room, ceil_div(self.count, _FEWEST_ROWS * THREADS // lanes))

    def partials(self, sums: int) -> Tensor:
        """Room for each block's part of so many sums a channel, until the next workspace."""
        return default_pool(self.device).workspace((self._blocks[1], sums, self.channels))

    def launch(self, kernel: Kernel, *values: Any) -> None:
        kernel(self.count, self.channels, *values, blocks=self._blocks, threads=self._threads)
