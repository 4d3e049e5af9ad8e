"""Muon (Jordan et al., 2024), also for latent binary weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qnet.train.averaging import averaged_weights

Tensors = tuple[Tensor, ...]

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3
_ADAM_RMS = 0.2  # Liu et al., "Muon is Scalable for LLM Training", 2025


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised, one matrix of filters a layer.

    A latent binary weight is kept at norm √(output channels). Signs do not depend on the norm, so
    the learning rate alone sets how often they flip. `torch.optim.Muon` has no such constraint,
    and takes only matrices. Other weights decay, and their update is as large as Adam's usually is.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: Tensor,
        momentum: float,
        weight_decay: float = 0.0,
        is_binary: bool = True,
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.is_binary = is_binary

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        alike = defaultdict(list)  # Layers of one shape share their many small launches.
        for weight, grad, velocity, group in averaged_weights(self, "velocity"):
            tensors = [tensor.movedim(1, -1) for tensor in (weight, grad, velocity)]
            alike[id(group), weight.shape].append((*tensors, group))
        for layers in alike.values():
            weights, grads, velocities, groups = zip(*layers, strict=True)
            self._update(weights, grads, velocities, groups[0])

    def _update(
        self, weights: Tensors, grads: Tensors, velocities: Tensors, group: dict[str, Any]
    ) -> None:
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, grads)
        directions = torch._foreach_add(grads, velocities, alpha=group["momentum"])
        updates = orthogonalise(torch.stack(directions).flatten(2))
        matrices = (stacked := torch.stack(weights)).flatten(2)
        if self.is_binary:
            matrices.addcmul_(updates, group["lr"], value=-1)
            matrices.mul_(matrices.shape[1] ** 0.5 / _norms(matrices))
        else:
            size = _ADAM_RMS * max(matrices.shape[1:]) ** 0.5
            matrices.mul_(1 - group["lr"] * group["weight_decay"])
            matrices.addcmul_(updates, group["lr"], value=-size)
        torch._foreach_copy_(weights, matrices.view_as(stacked).unbind())


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix, or each of a stack, with its singular values pushed towards 1."""
    if matrix.dim() == 2:
        return orthogonalise(matrix[None])[0]
    if matrix.shape[1] > matrix.shape[2]:
        return orthogonalise(matrix.mT).mT.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = matrix / _norms(matrix)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
