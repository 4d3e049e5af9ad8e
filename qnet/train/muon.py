"""Muon (Jordan et al., 2024), also for latent binary weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from qnet.train.averaging import averaged_weights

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
        for weight, grad, velocity, group in averaged_weights(self, "velocity"):
            velocity.mul_(group["momentum"]).add_(grad)
            direction = grad.add(velocity, alpha=group["momentum"])
            update = orthogonalise(direction.flatten(1)).view(weight.shape)
            if self.is_binary:
                weight.addcmul_(update, group["lr"], value=-1)
                weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
            else:
                size = _ADAM_RMS * max(weight.flatten(1).shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcmul_(update, group["lr"], value=-size)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with its singular values pushed towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
