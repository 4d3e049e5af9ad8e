"""Launching cuda/sums.cu."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qnet.gpu.kernels.common import THREADS, c_type, ceil_div, shipped_kernel
from qnet.gpu.launcher import Kernel
from qnet.gpu.parameters import Parameter
from qnet.gpu.plans import Launch, plan

_BLOCK = 8, 64  # columns, and the threads that share each


@cache
def sum_kernels(dtype: torch.dtype = torch.float32) -> dict[str, Kernel]:
    floats = torch.float32
    arrays: dict[str, Parameter] = {"out": floats, "partials": floats}
    signatures: dict[str, dict[str, Parameter]] = {
        "add_partials": {"parts": np.int32, "columns": np.int32, **arrays},
        "finish_moments": {
            "parts": np.int32,
            "channels": np.int32,
            **arrays,
            "count": np.int64,
            "pivot": dtype,
        },
        "track_moments": {
            "channels": np.int32,
            "mean": floats,
            "variance": floats,
            "batches": torch.int64,
            "moments": floats,
            "momentum": np.float32,
            "unbias": np.float32,
        },
    }
    constants = {"ELEMENT": c_type(dtype)}
    return {
        name: shipped_kernel("sums.cu", name, parameters, constants, alignment=1, outputs=["out"])
        for name, parameters in signatures.items()
    }


def plan_totals(parts: int, columns: int, device: torch.device) -> Launch:
    """Takes the totals, to be filled, and the partial sums."""
    kernel = sum_kernels()["add_partials"]
    return Launch(kernel, device, columns // _BLOCK[0], _BLOCK, parts=parts, columns=columns)


def plan_moments(
    parts: int, channels: int, count: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> Launch:
    """Takes the moments, to be filled, the partial sums, and their pivot of `dtype` or None."""
    kernel, blocks = sum_kernels(dtype)["finish_moments"], channels // _BLOCK[0]
    return Launch(kernel, device, blocks, _BLOCK, parts=parts, channels=channels, count=count)


@plan
def _tracking(channels: int, count: int, momentum: float, device: torch.device) -> Launch:
    scalars = {"channels": channels, "momentum": momentum, "unbias": count / (count - 1)}
    kernel = sum_kernels()["track_moments"]
    return Launch(kernel, device, ceil_div(channels, THREADS), THREADS, **scalars)


def track_moments(
    moments: Tensor, count: int, momentum: float, mean: Tensor, variance: Tensor, batches: Tensor
) -> None:
    _tracking(mean.numel(), count, momentum, mean.device)(mean, variance, batches, moments)
