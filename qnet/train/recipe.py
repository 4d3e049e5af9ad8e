"""Setting up each stage of a run: its model, the weights that it starts from, and its teacher."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from qnet.checkpoint import Checkpoint
from qnet.config import Config, load_config, stage_configs
from qnet.errors import ArgumentError, ConfigError
from qnet.models.building import build_model, user_sources
from qnet.nn.diagnostics import warn_about_constant_signs
from qnet.nn.summary import summarise
from qnet.ops.backend import describe_backend
from qnet.plugins import import_modules
from qnet.train.distillation import Teacher
from qnet.train.folder import RunFolder
from qnet.train.loop import Trainer
from qnet.train.placement import check_model
from qnet.train.pretrained import Source, adopt, open_source
from qnet.train.ranks import Ranks
from qnet.train.state import Progress
from qnet.train.task import load_task


class Recipe:
    """A config without `stages` is a recipe of one stage. The last stage uses the run's folder."""

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        model: nn.Module | None = None,
        train_data: Any = None,
        val_data: Any = None,
        resumed: RunFolder | None = None,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise ArgumentError(f"model must be an nn.Module, not {type(model).__name__}")
        self.ranks, self._own_model, self._names = ranks, model, list(stage_configs(config))
        saved = self._checkpoints(resumed) if resumed else {}
        self._resumed: Checkpoint | None
        first, self._resumed = saved.popitem() if saved else (self._names[0], None)
        self.earlier_seconds = sum(Progress.of(done).train_seconds for done in saved.values())

        self.start, inherited = None, None
        stem: str | None = None
        if self._resumed is not None:
            inherited, stem = self._resumed.preprocess, self._resumed.config.model.stem
        elif config.model.init:
            self.start = open_source(config.model.init)
            inherited, stem = self.start.preprocess, self.start.stem
        if stem and config.model.init and config.model.stem == "auto":
            config = load_config(config, [f"model.stem={stem}"], needs_data=False)
        every = stage_configs(config)
        self.stages = {name: every[name] for name in self._names[self._names.index(first) :]}
        if model is not None and any(stage.model != config.model for stage in self.stages.values()):
            raise ConfigError("a stage cannot change `model` when qnet.fit is given a model")
        self.task = load_task(config.data, inherited, train_data, val_data)
        self.modules = import_modules(
            s for stage in every.values() for s in user_sources(stage.model)
        )

        # A mistake in a late stage shows now, not after the earlier ones have trained.
        self.models = {name: self._build(stage) for name, stage in self.stages.items()}
        self.teachers = {name: self._outside_teacher(name) for name in self.stages}
        self._parents = {b: a for a, b in pairwise(self.stages) if self.stages[b].model.inherit}
        for name, parent in self._parents.items():
            self._check_inheritance(name, parent)

    def trainers(self, run: RunFolder) -> Iterator[tuple[Trainer, RunFolder]]:
        """Each remaining stage's trainer, which must have run before the next is asked for."""
        start, backend = self.start, describe_backend(self.ranks.device)
        ranks = f", in {self.ranks.size} rank(s)" if self.ranks.is_distributed else ""
        for name, config in self.stages.items():
            folder, stage = self._folder(run, name), f" stage {name}" if name else ""
            self.ranks.say(f"Training{stage} in {folder.path} on {backend}{ranks}")
            teacher, distill = self.teachers.pop(name), config.train.distill
            if teacher is None and distill.teacher is not None:
                source = self._result(run, distill.teacher)
                teacher = Teacher(source, distill, self.task, self.modules)
            if name in self._parents:
                start = self._result(run, self._parents[name])
            trainer = self.trainer(name, start, teacher, self.ranks.say)
            if self._resumed is not None:
                trainer.restore(self._resumed)
                self._resumed = None
                self.ranks.say(f"Resuming after step {trainer.progress.step:,}")
            yield trainer, folder
            start = None

    def trainer(
        self, name: str, start: Source | None, teacher: Teacher | None, show: Callable[[str], None]
    ) -> Trainer:
        model, task = self.models.pop(name), self.task
        show(str(task))
        if start is not None:
            show(str(adopt(model, start, task.classes)))
        show(summarise(model, task.input_shape, self.ranks.device))
        warn_about_constant_signs(model, task.input_shape)
        blank = Checkpoint(
            self.stages[name],
            task.classes,
            task.preprocess,
            weights={},
            tensor_shape=None if task.preprocess else task.input_shape,
            own_module=None if self._own_model is None else type(model).__name__,
        )
        return Trainer(blank, model, task, self.ranks, teacher)

    def _folder(self, run: RunFolder, name: str) -> RunFolder:
        return run if name == self._names[-1] else run.stage(name)

    def _last(self, run: RunFolder, name: str) -> Checkpoint:
        return self.ranks.from_leader(partial(Checkpoint.load, self._folder(run, name).last))

    def _result(self, run: RunFolder, name: str) -> Source:
        return Source.of(self._last(run, name), f"stage {name}")

    def _checkpoints(self, run: RunFolder) -> dict[str, Checkpoint]:
        begun = (n for n in self._names if self.ranks.from_leader(self._folder(run, n).last.exists))
        return {name: self._last(run, name) for name in begun}

    def _build(self, config: Config) -> nn.Module:
        torch.manual_seed(config.run.seed)
        model, task = self._own_model, self.task
        if model is None:
            model = build_model(config.model, task.input_shape, len(task.classes), self.modules)
        if self._own_model is not None or config.model.factory:
            check_model(model, task)
        return model

    def _check_inheritance(self, name: str, parent: str) -> None:
        if self.stages[name].model == self.stages[parent].model:
            return
        untrained = Source(parent, self.models[parent].state_dict(), None)
        try:
            adopt(copy.deepcopy(self.models[name]), untrained, self.task.classes)
        except ConfigError:
            raise ConfigError(
                f"stage {name} cannot start from the weights of {parent}, which is another "
                f"network. For new weights, set stages.{name}.model.inherit=false"
            ) from None

    def _outside_teacher(self, name: str) -> Teacher | None:
        distill, names = self.stages[name].train.distill, self._names
        if distill.teacher is None or distill.teacher in names[: names.index(name)]:
            return None
        if distill.teacher in names:
            raise ConfigError(
                f"stage {name} cannot learn from {distill.teacher}, which is not earlier"
            )
        return Teacher(open_source(distill.teacher), distill, self.task, self.modules)
