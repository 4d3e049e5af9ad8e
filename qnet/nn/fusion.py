"""When a fused op may stand in for modules. Where it may not, they run one by one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from qnet.gpu.kernels.rows import THREAD_CHANNELS
from qnet.ops import backend

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def is_fusing(x: Any) -> bool:
    """Whether `x` is a batch of images where the kernels run. A traced value is not."""
    return (
        isinstance(x, Tensor)
        and backend.fuses(x.device)
        and not _is_transformed()
        and x.dim() == 4
        and x.dtype in _DTYPES
        and x.numel() > 0
    )


def _is_transformed() -> bool:
    """By torch.func, forward-mode differentiation or TorchScript, which need torch's own ops."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def suits_rows(x: Any) -> bool:
    """Whether it also has the layout of the fused passes."""
    return (
        is_fusing(x)
        and x.shape[1] % THREAD_CHANNELS == 0
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def is_plain(module: Any, *kinds: type[nn.Module]) -> bool:
    """Whether it is exactly one of those, in float32, and nobody would notice it being skipped."""
    return (
        type(module) in kinds
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and not (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)
        and all(p is None or p.dtype == torch.float32 for p in module._parameters.values())
    )
