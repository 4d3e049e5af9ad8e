"""Timing a packed model: its latency, its throughput, and where the time goes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from qnet.graph import Floats, Graph
from qnet.machine import processor_name
from qnet.runtime.cpu import CpuEngine
from qnet.runtime.packed import PackedModel
from qnet.text import format_bytes, table

_FEWEST_CALLS = 5
T = TypeVar("T")


@dataclass(frozen=True)
class LayerTime:
    """One of the engine's operations, with the elementwise nodes that are fused into it."""

    name: str
    op: str
    kernel: str
    macs: int
    ms: float


@dataclass(frozen=True)
class Timing:
    """Medians, through the public call. Latency is that of a batch of one."""

    engine: str
    latency_ms: float
    latency_p90_ms: float
    batch_size: int
    samples_per_second: float
    layers: tuple[LayerTime, ...]  # on the CPU only

    def __str__(self) -> str:
        lines = [
            f"Engine: {self.engine}",
            f"Latency: {self.latency_ms:.3f} ms; 9 calls in 10 within {self.latency_p90_ms:.3f} ms",
            f"Throughput: {self.samples_per_second:,.1f} samples/s in batches of {self.batch_size}",
        ]
        return "\n".join([self._profile(), *lines] if self.layers else lines)

    def _profile(self) -> str:
        total = sum(layer.ms for layer in self.layers)
        rows = [
            (
                layer.name,
                layer.op,
                layer.kernel,
                f"{1000 * layer.ms:9,.1f}",
                f"{layer.ms / total:6.1%}",
                round(layer.macs / layer.ms / 1e6) if layer.macs else "",
            )
            for layer in self.layers
        ]
        return table(("layer", "type", "kernel", "µs".rjust(9), " share", "GMAC/s"), rows)


def time_model(
    graph: Graph, *, device: str, threads: int | None, batch_size: int, seconds: float
) -> Timing:
    """On random inputs, for about `seconds` in all."""
    model = PackedModel(graph, device=device, threads=threads)
    x = np.random.default_rng(0).standard_normal((batch_size, *graph.input_shape), np.float32)
    latencies = _repeat(lambda: _seconds(model, x[:1]), seconds / 3)
    batch_seconds = statistics.median(_repeat(lambda: _seconds(model, x), seconds / 3))
    median, p90 = np.percentile(latencies, [50, 90]).tolist()
    name, layers = _profile(graph, threads, x[:1], seconds / 3) if device == "cpu" else (device, ())
    return Timing(name, 1000 * median, 1000 * p90, batch_size, batch_size / batch_seconds, layers)


def _profile(
    graph: Graph, threads: int | None, x: Floats, seconds: float
) -> tuple[str, tuple[LayerTime, ...]]:
    engine = CpuEngine(graph, threads)
    profiles = _repeat(lambda: engine.profile(x), seconds)
    medians = np.median([[taken for _, taken in profile] for profile in profiles], axis=0).tolist()
    layers = tuple(
        LayerTime(label.name, label.op, label.kernel, label.macs, 1000 * taken)
        for (label, _), taken in zip(profiles[0], medians, strict=True)
    )
    name = (
        f"{engine.instruction_set} on {processor_name()}, {engine.threads} thread(s), "
        f"{format_bytes(engine.working_bytes)} of working memory a sample"
    )
    return name, layers


def _seconds(model: PackedModel, x: Floats) -> float:
    start = time.perf_counter()
    model(x)
    return time.perf_counter() - start


def _repeat(measure: Callable[[], T], seconds: float) -> list[T]:
    """The first call only warms up."""
    measure()
    results: list[T] = []
    end = time.perf_counter() + seconds
    while len(results) < _FEWEST_CALLS or time.perf_counter() < end:
        results.append(measure())
    return results
