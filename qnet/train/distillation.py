"""Learning from a teacher's scores (Hinton et al., 2015)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qnet.config import DistillConfig
from qnet.errors import ConfigError
from qnet.nn.inference import evaluating
from qnet.plugins import Modules
from qnet.train.pretrained import Source
from qnet.train.task import Task


class Teacher(nn.Module):
    """Sees the student's batch, at its own size and normalisation where both are known."""

    gain: Tensor
    shift: Tensor

    def __init__(self, source: Source, config: DistillConfig, task: Task, modules: Modules) -> None:
        super().__init__()
        self.model, self.config = source.model(modules).requires_grad_(False), config
        gain, shift, self.size = torch.ones(()), torch.zeros(()), None
        if (ours := task.preprocess) and (theirs := source.preprocess):
            if ours.mode == "RGB" and theirs.mode == "L":
                raise ConfigError(f"the teacher {source.name} takes grey images, not colour")
            std, mean, own_std, own_mean = (
                torch.tensor(values).view(-1, 1, 1)
                for values in (ours.std, ours.mean, theirs.std, theirs.mean)
            )
            gain, shift, self.size = std / own_std, (mean - own_mean) / own_std, theirs.shape[1:]
        self.register_buffer("gain", gain)
        self.register_buffer("shift", shift)

        with evaluating(self):
            count = self(torch.zeros(1, *task.input_shape)).shape[1]
        if count != len(task.classes) or source.classes not in (None, task.classes):
            raise ConfigError(
                f"the teacher {source.name} has {count} classes that are not the data's "
                f"{len(task.classes)}. Fine-tune it on this data first"
            )

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain + self.shift
        if self.size not in (None, tuple(x.shape[2:])):
            x = F.interpolate(x, self.size, mode="bilinear", antialias=True)
        return self.model(x)

    def mix_into(self, label_loss: Tensor, x: Tensor, scores: Tensor) -> Tensor:
        """`(1 - weight) * label_loss + weight * T² * KL(teacher / T ‖ student / T)`."""
        weight, temperature = self.config.weight, self.config.temperature
        with torch.no_grad():
            targets = F.log_softmax(self(x).float() / temperature, 1)
        answers = F.log_softmax(scores.float() / temperature, 1)
        divergence = F.kl_div(answers, targets, reduction="batchmean", log_target=True)
        return (1 - weight) * label_loss + weight * temperature**2 * divergence
