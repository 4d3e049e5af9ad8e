"""Which implementation runs an op: the PyCUDA kernels or the reference."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch
from torch.autograd import forward_ad

from qnet.errors import ArgumentError, QNetWarning, suggest
from qnet.gpu import kernels
from qnet.gpu.context import INSTALL_PYCUDA, architecture, has_pycuda
from qnet.gpu.kernels.convolution import MIN_ARCHITECTURE, choose_form
from qnet.ops import reference

_BACKENDS = ("auto", "reference")
_chosen = "auto"  # One for the process, because autograd runs backward on threads of its own.


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, `"reference"` runs plain torch on a GPU too; `"auto"` is the default."""
    global _chosen
    if name not in _BACKENDS:
        raise ArgumentError(f"unknown back end {name!r}. {suggest(name, _BACKENDS)}")
    previous, _chosen = _chosen, name
    try:
        yield
    finally:
        _chosen = previous


def backend_for(device: torch.device) -> ModuleType:
    if device.type == "cuda" and _chosen == "auto" and _pycuda_or_warning():
        return kernels
    return reference


@cache
def _pycuda_or_warning() -> bool:
    if has_pycuda():
        return True
    warnings.warn(
        f"PyCUDA is not installed, so the slower reference ops run on the GPU. {INSTALL_PYCUDA}",
        QNetWarning,
        stacklevel=1,
    )
    return False


def uses_kernels(device: torch.device) -> bool:
    return backend_for(device) is kernels


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. Both need torch's own ops."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def fuses(device: torch.device) -> bool:
    """Whether training layers take their fused forms there."""
    return device.type == "cuda" and _chosen == "auto" and _can_launch()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_launch() -> bool:
    return _pycuda_or_warning()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_matrix_cores(device: torch.device) -> bool:
    return device.type != "cuda" or architecture(device) >= MIN_ARCHITECTURE


def describe_backend(device: torch.device) -> str:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    ops = "PyCUDA kernels" if uses_kernels(device) else "reference ops"
    return f"{place} with the {ops}"


def binary_kernel_name(device: torch.device, filters_per_group: int) -> str:
    if not uses_kernels(device):
        return "reference"
    return choose_form(filters_per_group, architecture(device))
