"""What Bop and Muon share: one running average of the gradient for each weight."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def averaged_weights(
    optimizer: torch.optim.Optimizer, key: str
) -> Iterator[tuple[Tensor, Tensor, Tensor, dict[str, Any]]]:
    """Each weight that has a gradient, that gradient, its state under `key`, and its options."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                state = optimizer.state[weight]
                if not state:
                    state[key] = torch.zeros_like(weight)
                yield weight, weight.grad, state[key], group
