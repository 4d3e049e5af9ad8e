"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018), decided on the device."""

from typing import Any

import torch
from torch import Tensor

from qnet.errors import TrainingError

_INITIAL, _GROWTH_INTERVAL = 2.0**16, 2000
_MOST_SKIPS = 40  # in a row, by when the scale is below fp16's smallest number


class LossScale:
    """Halves when gradients overflow, and doubles after 2,000 steps in which they have not.

    `torch.GradScaler` follows the same rule, but decides for each optimizer alone, and on the host.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(_INITIAL, device=device)
        self._good_steps = torch.tensor(0, device=device)
        self._skips_in_a_row = torch.tensor(0, device=device)

    def update(self, is_skipped: Tensor, loss: Tensor) -> None:
        """A lower scale cannot mend an overflow in the forward pass, so that leaves it as it is."""
        self._skips_in_a_row.add_(1).mul_(is_skipped)
        self._good_steps.add_(1).mul_(~is_skipped)
        grows, shrinks = self._good_steps >= _GROWTH_INTERVAL, is_skipped & loss.isfinite()
        self._good_steps.mul_(~grows)
        self.value.mul_(1 + grows - 0.5 * shrinks).clamp_(max=2.0**127)

    def check(self) -> None:
        """Raise if training has come to a halt. Waits for the device."""
        if (skips := int(self._skips_in_a_row)) >= _MOST_SKIPS:
            raise TrainingError(
                f"the last {skips:,} steps overflowed fp16 at any loss scale. Lower optimizer.lr, "
                "or set train.precision to bf16 or fp32; any earlier checkpoint is intact"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self.value), "_growth_tracker": int(self._good_steps)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.value.fill_(saved["scale"])
        self._good_steps.fill_(saved["_growth_tracker"])
