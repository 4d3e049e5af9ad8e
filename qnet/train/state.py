"""What a checkpoint holds besides weights, and what must be the same to resume from it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from qnet.checkpoint import Checkpoint
from qnet.config import Config
from qnet.errors import ConfigError
from qnet.train.meter import Tally
from qnet.train.task import Task

_FREE_TO_CHANGE = (
    *("run.dir", "run.device", "run.backend", "memory.*", "optimizer.*lr", "stages.*"),
    *("data.path", "data.val_path", "data.format", "data.skip_corrupt"),
    *("data.workers", "data.cache"),
    *("train.epochs", "train.accumulate", "train.clip_norm", "train.precision"),
    *("train.eval_every", "train.log_every", "train.checkpoint_minutes", "train.cuda_graph"),
)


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


def check_resumable(checkpoint: Checkpoint, config: Config, task: Task) -> None:
    then, now = (dict(flattened(c.model_dump(mode="json"))) for c in (checkpoint.config, config))
    changes = [
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and not any(fnmatchcase(key, p) for p in _FREE_TO_CHANGE)
    ]
    if changes:
        raise ConfigError(
            f"cannot resume with other settings: {'; '.join(changes)}. Resume with the run's own "
            "config.yaml, or start a new run from its weights with model.init"
        )
    if "optimizers" not in checkpoint.training:
        raise ConfigError("cannot resume from a checkpoint without the optimizers' state")
    facts = {
        "number of training images": (checkpoint.training["images"], len(task.train)),
        "classes": (checkpoint.classes, task.classes),
        "shape": (checkpoint.input_shape, task.input_shape),
    }
    if changed := [name for name, (old, new) in facts.items() if old != new]:
        raise ConfigError(
            f"cannot resume on other data: the {' and '.join(changed)} changed. Put back what was "
            "removed (data.skip_corrupt=true passes over a corrupt or empty file), or start a new "
            "run from these weights with model.init"
        )


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
