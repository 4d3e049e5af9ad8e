"""BatchNorm, alone or fused with the shortcut and the activation after it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qnet.nn.fusion import is_plain, suits_rows
from qnet.nn.leaves import fx_leaf
from qnet.nn.react import RPReLU, Shift
from qnet.ops import passes
from qnet.ops.fused import Normalize, Origin


class BatchNorm(nn.BatchNorm2d):
    """Falls back on its running statistics when a batch holds only one value a channel."""

    @fx_leaf
    def forward(self, input: Tensor) -> Tensor:
        if _suits(self, input):
            return _fused(self, input, None, None, None)
        if input.numel() > input.shape[1]:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def normalize(
    norm: nn.Module,
    y: Tensor,
    act: nn.Module,
    shortcut: Callable[[], Tensor] | None = None,
    origin: Origin | None = None,
) -> Tensor:
    """`act(norm(y) + shortcut())`. With its `origin`, `y` is not kept for the backward pass."""
    if not (is_plain(norm, BatchNorm) and _suits(norm, y) and _is_known(act, y.shape[1])):
        return act(norm(y) if shortcut is None else norm(y) + shortcut())
    addend = None if shortcut is None else shortcut()
    if addend is not None and (addend.dtype != y.dtype or addend.shape != y.shape):
        return act(norm(y) + addend)
    return _fused(norm, y, addend, act, origin)


def learns_by_batch(norm: Any, channels: int) -> bool:
    """Whether it is training, with the default options and its tensors in float32."""
    return (
        norm.training
        and norm.track_running_stats
        and norm.num_batches_tracked is not None
        and isinstance(norm.momentum, float)
        and _has_float32_vectors(norm, channels)
    )


def track(norm: Any, moments: Tensor, count: int) -> None:
    """Move its running statistics towards the moments of so many values."""
    statistics = norm.running_mean, norm.running_var, norm.num_batches_tracked
    passes.track_moments(moments, count, norm.momentum, *statistics)


def _suits(norm: nn.Module, y: Tensor) -> bool:
    if not suits_rows(y):
        return False
    if norm.training:
        return y.numel() > y.shape[1] and learns_by_batch(norm, y.shape[1])
    # As for a teacher. Evaluation in float32 keeps torch's rounding, which conversion follows.
    is_rough = y.dtype != torch.float32 and not torch.is_grad_enabled()
    return is_rough and _has_float32_vectors(norm, y.shape[1])


def _has_float32_vectors(norm: Any, channels: int) -> bool:
    tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return all(
        t is not None and t.dtype == torch.float32 and t.shape == (channels,) for t in tensors
    )


def _is_known(act: Any, channels: int) -> bool:
    if not is_plain(act, RPReLU):
        return is_plain(act, nn.Identity, nn.ReLU)
    parts = is_plain(act.before, Shift), is_plain(act.prelu, nn.PReLU), is_plain(act.after, Shift)
    return all(parts) and all(vector.shape == (channels,) for vector in _vectors(act))


def _vectors(act: Any) -> list[Tensor]:
    return [act.before.bias, act.prelu.weight, act.after.bias] if isinstance(act, RPReLU) else []


def _fused(
    norm: Any, y: Tensor, addend: Tensor | None, act: nn.Module | None, origin: Origin | None
) -> Tensor:
    vectors, relu = [norm.weight, norm.bias, *_vectors(act)], isinstance(act, nn.ReLU)
    if not norm.training:
        running = torch.stack([norm.running_mean, norm.running_var])
        return passes.normalize(y, addend, running, vectors, norm.eps, relu)
    out, moments = Normalize.apply(y, addend, origin, norm.eps, relu, *vectors)
    track(norm, moments, y.numel() // y.shape[1])
    return out
