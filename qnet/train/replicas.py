"""Keeping the ranks' copies of a model the same, with one all-reduce a step."""

import torch
from torch import Tensor, nn

from qnet.nn.quantizers.calibration import calibrated_in
from qnet.train.buckets import Bucket
from qnet.train.ranks import Ranks
from qnet.train.roles import other_buffers


class Replicas:
    """Sums the ranks' gradients, in phases that a CUDA graph can be split around.

    DistributedDataParallel exchanges gradients inside the backward pass, which a graph would then
    have to hold. Here a step calls `collect`, which can be captured, then `agree` and `exchange`.
    Replays need only `exchange`, since they use the same parameters each time.
    """

    def __init__(self, model: nn.Module, parameters: list[Tensor], ranks: Ranks) -> None:
        self._model, self._parameters, self._ranks = model, parameters, ranks
        self._bucket = Bucket([*parameters, torch.empty(3, device=ranks.device)])
        self._buffers: list[Tensor] = []
        self._unsettled = calibrated_in(model)
        ranks.copy_from_leader([*model.parameters(), *model.buffers()])

    def collect(self, figures: Tensor) -> Tensor:
        """Copy the gradients and figures for the exchange. Returns the figures' future sum."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        self._bucket.copy_from([*grads, figures])
        return self._bucket.views[-1]

    def agree(self) -> None:
        """Give each parameter that any rank has used its place in the sum as its gradient."""
        is_used = self._ranks.largest(*(p.grad is not None for p in self._parameters))
        for index, parameter in enumerate(self._parameters):
            parameter.grad = self._bucket.views[index] if is_used[index] else None
        self._buffers = other_buffers(self._model)
        if self._unsettled:
            self._share_calibration()

    def exchange(self) -> None:
        for flat in self._bucket.flats:
            self._ranks.add_up(flat)
        self._ranks.copy_from_leader(self._buffers)

    def _share_calibration(self) -> None:
        """Each rank fits a quantizer to its own batch. All take the first rank's that has a fit."""
        fits = {
            index: {name: _on_host(value) for name, value in quantizer.state_dict().items()}
            for index, quantizer in enumerate(self._unsettled)
            if quantizer.is_calibrated
        }
        if not self._ranks.largest(len(fits))[0]:
            return
        for theirs in reversed(self._ranks.gather(fits)):
            fits |= theirs
        for index, state in fits.items():
            self._unsettled[index].load_state_dict(state)
        self._unsettled = [q for index, q in enumerate(self._unsettled) if index not in fits]


def _on_host(value: object) -> object:
    """A pickled tensor would be unpickled on its sender's GPU."""
    return value.cpu() if isinstance(value, Tensor) else value
