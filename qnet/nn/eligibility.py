"""When a fused op may stand in for modules. Where it may not, they run one by one.

These checks run for every layer at every step, so they read a module's dictionaries directly.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qnet.gpu.kernels.rows import THREAD_CHANNELS
from qnet.ops import backend

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def is_fusing(x: Any) -> bool:
    """Whether `x` is a batch of images where the kernels run, and nothing watches modules."""
    return (
        isinstance(x, Tensor)
        and backend.fuses(x.device)
        and not (backend.is_transformed() or torch.jit.is_tracing())  # type: ignore[attr-defined]
        and not has_global_hooks()
        and x.dim() == 4
        and x.dtype in _DTYPES
        and x.numel() > 0
    )


def suits_rows(x: Any) -> bool:
    """Whether the fused passes can also divide its channels among their threads."""
    return is_fusing(x) and x.shape[1] % THREAD_CHANNELS == 0


def is_channels_last(x: Tensor) -> bool:
    """Whether torch would give a convolution of `x` that layout."""
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The dictionaries that hold its hooks."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def is_plain(module: Any, *kinds: type[nn.Module]) -> bool:
    """Whether it is exactly one of those, and nobody would notice it being skipped."""
    return not (
        type(module) not in kinds
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def has_global_hooks() -> bool:
    """Whether some hook sees every module."""
    return (
        len(torch_module._global_forward_hooks)
        + len(torch_module._global_forward_pre_hooks)
        + len(torch_module._global_backward_hooks)
        + len(torch_module._global_backward_pre_hooks)
    ) > 0


def are_vectors(tensors: Any, channels: int, device: torch.device) -> bool:
    """Whether each holds a float32 for each channel, on that device. The kernels trust this."""
    for tensor in tensors:
        if tensor is None or tensor.dtype is not torch.float32 or tensor.device != device:
            return False
        if tensor.shape != (channels,) or not tensor.is_contiguous():
            return False
    return True
