"""Trying a model out: whether it suits the data, and which layout it accepts on its device."""

import warnings

import torch
from torch import nn

from qnet.convert.exporting import check_convertible
from qnet.errors import ArgumentError, ConfigError, ConversionError, QNetError, QNetWarning
from qnet.nn.inference import copy_of, device_of, evaluating
from qnet.train.task import Task


def place(
    model: nn.Module, task: Task, device: torch.device, is_users: bool
) -> torch.memory_format:
    """Channels-last, unless the model cannot bear it, as when it flattens by `view`."""
    layout = torch.channels_last if len(task.input_shape) == 3 else torch.contiguous_format
    if is_users:
        try:
            _probe(model, task, layout)
        except RuntimeError:
            layout = torch.contiguous_format
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    return layout


def check_model(model: nn.Module, task: Task) -> None:
    """Find out before training whether a user's model suits the data, and can be packed."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("the model has lazy layers. Call it on a batch first")
    try:
        scores = _probe(model, task, torch.contiguous_format)
    except QNetError:
        raise
    except RuntimeError as error:
        raise ConfigError(
            f"the model fails on inputs of shape {task.input_shape}: {error}"
        ) from error
    shape = tuple(scores.shape[1:]) if isinstance(scores, torch.Tensor) else type(scores).__name__
    if shape != (len(task.classes),):
        raise ConfigError(
            f"the model returns {shape} for each sample, but the data has {len(task.classes)} "
            "classes. Change the model, or set data.classes"
        )
    try:
        check_convertible(model, task.examples(2)[0])
    except (ConversionError, ArgumentError) as error:
        warnings.warn(
            f"the model will train, but cannot be packed: {error}", QNetWarning, stacklevel=1
        )


def _probe(model: nn.Module, task: Task, layout: torch.memory_format) -> object:
    trial = copy_of(model).to(memory_format=layout)  # type: ignore[call-overload]
    with evaluating(trial):  # on a copy, since a forward pass calibrates quantizers
        x = torch.zeros(2, *task.input_shape, device=device_of(trial))
        return trial(x.to(memory_format=layout))
