"""What a checkpoint holds besides weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from qnet.checkpoint import Checkpoint
from qnet.train.meter import Tally


@dataclass
class Progress:
    step: int = 0  # taken so far
    epoch: int = 0  # finished so far, with any evaluation
    top1: float = 0.0
    top5: float = 0.0
    best_merit: float = -math.inf
    train_seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)  # of the present epoch

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        saved = checkpoint.training["progress"]
        return cls(**saved | {"tally": Tally(**saved["tally"])})

    def state_dict(self) -> dict[str, Any]:
        return {"progress": asdict(self)}


def random_state(device: torch.device) -> dict[str, Tensor]:
    """What dropout and its like draw from."""
    own = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **own}


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
