"""Bop (Helwegen et al., "Latent Weights Do Not Exist", 2019)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from qnet.train.averaging import averaged_weights


class Bop(torch.optim.Optimizer):
    """Flips a weight when its average gradient passes `threshold` and has the weight's sign.

    The average moves by the share `lr` at each step. Magnitudes stay, and so does any scale that a
    quantizer takes from them.
    """

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, threshold: float) -> None:
        super().__init__(weights, {"lr": lr, "threshold": threshold})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, grad, average, group in averaged_weights(self, "average"):
            average.lerp_(grad, group["lr"])
            signs = torch.where(weight >= 0, 1.0, -1.0)
            flipped = -signs * weight.abs().clamp(min=torch.finfo(weight.dtype).tiny)
            weight.copy_(torch.where(average * signs > group["threshold"], flipped, weight))
