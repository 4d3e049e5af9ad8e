"""Running a graph on the C++ engine."""

import os
import threading
from typing import Any

import numpy as np

from qnet.errors import ArgumentError, DeviceError
from qnet.graph import Floats, Graph
from qnet.machine import usable_cores
from qnet.runtime.cpu.native import native
from qnet.runtime.cpu.planner import Label, Planner

_MAX_THREADS = 1024


def instruction_sets() -> list[str]:
    """Those that this processor supports, fastest first."""
    return [kernels.name for kernels in native.supported_kernels()]


def choose_kernels() -> Any:
    """The fastest kernels, unless `QNET_CPU_ISA` forces a set."""
    names = instruction_sets()
    name = os.environ.get("QNET_CPU_ISA", "").lower() or names[0]
    if name not in names:
        raise DeviceError(f"QNET_CPU_ISA is {name!r}; this processor has {', '.join(names)}")
    return native.supported_kernels()[names.index(name)]


class CpuEngine:
    """Calls from several threads take turns, without holding the GIL."""

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        threads = usable_cores() if threads is None else threads
        if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
            raise ArgumentError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")
        kernels = choose_kernels()
        planner = Planner(graph, kernels, threads)
        planner.plan()
        self.threads: int = threads
        self.instruction_set: str = kernels.name
        self.working_bytes = sum(planner.ledger.sizes[:3])  # for one sample on one thread
        self._engine = native.Engine(kernels, planner.operations, planner.ledger.sizes, threads)
        self._tables = planner.tables  # The engine points into these.
        self._labels = planner.labels
        self._output_shape = graph.output_shape
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held lock

    def __call__(self, x: Floats) -> Floats:
        out = np.empty((len(x), *self._output_shape), np.float32)
        with self._turn():
            self._engine.run(np.require(x, requirements=["C", "A"]), out)
        return out

    def profile(self, x: Floats) -> list[tuple[Label, float]]:
        """Each operation and its seconds, for a batch of one."""
        out = np.empty(self._output_shape, np.float32)
        with self._turn():
            seconds = self._engine.profile(np.require(x, requirements=["C", "A"]), out)
        return list(zip(self._labels, seconds, strict=True))

    def _turn(self) -> "threading.Lock":
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.Lock())
