"""Packed ResNet-18s against their targets: 224×224, batch 1, one thread, in one interleaved run."""

import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import cpu_peers
import numpy as np
import torch
import typer
from PIL import Image
from plots import Ratio, plot_ratios

import qnet
from qnet.graph import Floats, read_graph
from qnet.machine import processor_name
from qnet.runtime.cpu import CpuEngine, instruction_sets
from qnet.text import table

Figures = dict[str, float]
Probe = Callable[[], Figures]  # takes one reading of each of its figures

OPENVINO, OPENVINO_AVX2, ONNX = "OpenVINO int8", "OpenVINO int8, AVX2", "ONNX Runtime fp32"
FLOAT_STEM, BYTE_STEM = BINARY = "Bi-Real-18, float stem", "Bi-Real-18, 8-bit stem"
TWO_THREADS, BATCH, APART = "2 threads", "batch 10", "batch 10, 2 threads"


def outer_layers(bits: int) -> dict[str, Any]:
    return {"layers": {"stem": {"bits": bits}, "*.shortcut": {"bits": bits}}}


MODELS: dict[str, dict[str, Any]] = {
    FLOAT_STEM: {},
    BYTE_STEM: outer_layers(8),
    "W4A4": {"block": "basic", "weight_bits": 4, "act_bits": 4, **outer_layers(4)},
    "W8A8": {"block": "basic", "weight_bits": 8, "act_bits": 8, **outer_layers(8)},
}

# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_in_child: list[Probe] = []


def timed(name: str, work: Callable[[], object]) -> Figures:
    """Milliseconds of a call, after one that warms the caches."""
    work()
    start = time.perf_counter()
    work()
    return {name: 1000 * (time.perf_counter() - start)}


def pack(name: str, calibration: torch.Tensor, folder: Path) -> Path:
    model = qnet.models.resnet(18, **MODELS[name])
    model(calibration)
    preprocess = qnet.Preprocess(resize=256, crop=224, mean=(128,) * 3, std=(64,) * 3)
    return qnet.export(model, calibration, folder / f"{name}.qnet", preprocess).path


def packed(path: Path, x: Floats, way: str) -> Probe:
    """`way` is an instruction set, or else two threads, a batch of ten or both on the fastest."""
    with patch.dict(os.environ, QNET_CPU_ISA=way if way in instruction_sets() else ""):
        model = qnet.load(path, threads=2 if TWO_THREADS in way else 1)
    batch = x.repeat(10 if BATCH in way else 1, axis=0)
    return partial(timed, f"{path.stem} {way}", partial(model, batch))


def limited_openvino(child: Executor, folder: Path, x: Floats) -> Probe:
    """The limit holds for a whole process, so this peer takes its turns in another."""
    child.submit(_start_in_child, folder, x).result()
    return lambda: child.submit(_read_in_child).result()


def _start_in_child(folder: Path, x: Floats) -> None:
    _in_child.append(partial(timed, OPENVINO_AVX2, cpu_peers.openvino_int8(folder, x, "AVX2")))


def _read_in_child() -> Figures:
    return _in_child[0]()


def binary_layers(path: Path, x: Floats, folder: Path) -> Probe:
    """GMAC/s of the binary layers, with what is fused into them, and of the bare instructions."""
    source, library = Path(__file__).with_name("popcount_ceiling.cpp"), folder / "ceiling.so"
    flags = "-O2", "-shared", "-mavx512f", "-mavx512vpopcntdq"
    subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", library], check=True)
    count_bits = ctypes.CDLL(str(library)).count_bits
    count_bits.argtypes, count_bits.restype = [ctypes.c_int64], ctypes.c_int64
    engine = CpuEngine(read_graph(path), threads=1)

    def read() -> Figures:
        engine(x)
        layers = [
            (label, seconds) for label, seconds in engine.profile(x) if label.kernel == "bits"
        ]
        macs, start = sum(label.macs for label, _ in layers), time.perf_counter()
        ceiling = count_bits(150_000) / (time.perf_counter() - start)
        rates = {f"rate of {label.name}": label.macs / seconds for label, seconds in layers}
        rates |= {"binary rate": macs / sum(seconds for _, seconds in layers), "ceiling": ceiling}
        return {name: rate / 1e9 for name, rate in rates.items()}

    return read


def predict_process(path: Path, folder: Path) -> Probe:
    photo = folder / "photo.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)).save(photo)
    command = [str(Path(sys.executable).with_name("qnet")), "predict", str(path), str(photo)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has it.

    def read() -> Figures:
        launch = [sys.executable, "-c", _LAUNCHER, *command]
        seconds, peak = subprocess.check_output(launch, env=environment).split()
        unit = 1 if sys.platform == "darwin" else 1024
        return {f"{path.stem} s": float(seconds), f"{path.stem} MB": int(peak) * unit / 1e6}

    return read


def medians(probes: list[Probe], rounds: int) -> Figures:
    readings: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for probe in probes:
            for name, value in probe().items():
                readings[name].append(value)
    return {name: statistics.median(values) for name, values in readings.items()}


def measure(folder: Path, rounds: int) -> Figures:
    torch.manual_seed(0)
    calibration = torch.randn(8, 3, 224, 224)
    x, isas = calibration[:1].numpy(), instruction_sets()
    cpu_peers.write_models(calibration, folder)
    paths = {name: pack(name, calibration, folder) for name in MODELS}
    ways = [isas[0], TWO_THREADS, BATCH, APART, *isas[1:]]
    own = {(name, way): packed(paths[name], x, way) for name in MODELS for way in ways}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        probes: list[Probe] = [
            partial(timed, ONNX, cpu_peers.onnx_runtime_float(folder, x)),
            partial(timed, OPENVINO, cpu_peers.openvino_int8(folder, x)),
            *(own.pop((name, way)) for name in MODELS for way in ways[:4]),
        ]
        if "avx512" in isas:
            probes.append(binary_layers(paths[FLOAT_STEM], x, folder))
        if "avx2" in isas:
            probes.append(limited_openvino(child, folder, x))
            probes += [own.pop(key) for key in product(BINARY, ["avx2"]) if key in own]
        figures = medians(probes, rounds)
    figures |= medians(list(own.values()), 5)  # No target depends on these.
    return figures | medians([predict_process(path, folder) for path in paths.values()], 9)


def targets(figures: Figures) -> list[Ratio]:
    ms = {name: figures[f"{name} {instruction_sets()[0]}"] for name in MODELS}
    ratios = [
        Ratio(f"{FLOAT_STEM}: speed against {OPENVINO}", figures[OPENVINO] / ms[FLOAT_STEM], 1.8),
        Ratio(f"{BYTE_STEM}: speed against {OPENVINO}", figures[OPENVINO] / ms[BYTE_STEM], 2.7),
        Ratio(f"{BYTE_STEM}: speed against {ONNX}", figures[ONNX] / ms[BYTE_STEM], 9),
    ]
    if "ceiling" in figures:
        share = figures["binary rate"] / figures["ceiling"]
        ratios.append(Ratio("Binary 3×3 layers: share of the popcount ceiling", share, 0.6))
    for name in BINARY if OPENVINO_AVX2 in figures else ():
        speed = figures[OPENVINO_AVX2] / figures[f"{name} avx2"]
        ratios.append(Ratio(f"{name}: speed against {OPENVINO}, both in AVX2", speed, 1.3))
    for name in ("W4A4", "W8A8"):
        slowness = ms[name] / figures[OPENVINO]
        ratios.append(Ratio(f"{name}: time against {OPENVINO}", slowness, 1.4, at_most=True))
    for name in MODELS:
        ratios.append(
            Ratio(
                f"{name}: speed of two threads against one",
                ms[name] / figures[f"{name} {TWO_THREADS}"],
                1.6,
            )
        )
    growth = max(figures[f"{name} {BATCH}"] / ms[name] for name in MODELS)
    return [*ratios, Ratio("Time of batch 10 against 1, worst model", growth, 11, at_most=True)]


def report(figures: Figures, ratios: list[Ratio]) -> None:
    print(f"{processor_name()}; {cpu_peers.VERSIONS}\n")
    rows = [
        (r.label, f"{r.measured:.2f}", f"{'≥≤'[r.at_most]} {r.target}", "" if r.is_met else "short")
        for r in ratios
    ]
    print(table(("ratio", "measured", "target", ""), rows), end="\n\n")

    lines = {f"{way}, ms": way for way in (*instruction_sets(), TWO_THREADS, BATCH, APART)}
    lines |= {"qnet predict, s (≤ 0.5)": "s", "qnet predict, MB (≤ 100)": "MB"}
    details = [
        (line, *(f"{figures[f'{name} {key}']:.2f}" for name in MODELS))
        for line, key in lines.items()
    ]
    print(table(("", *MODELS), details), end="\n\n")
    for peer in (OPENVINO, OPENVINO_AVX2, ONNX):
        if peer in figures:
            print(f"{peer}: {figures[peer]:.2f} ms")
    gains = (figures[f"{name} {BATCH}"] / figures[f"{name} {APART}"] for name in MODELS)
    print("The second core's worth on samples apart:", ", ".join(f"{gain:.2f}×" for gain in gains))
    if "ceiling" in figures:
        rates = [rate for name, rate in figures.items() if name.startswith("rate of")]
        print(
            f"Binary layers: {figures['binary rate']:,.0f} GMAC/s, each from {min(rates):,.0f} to "
            f"{max(rates):,.0f}, under a ceiling of {figures['ceiling']:,.0f}"
        )


def main(
    rounds: int = 60,
    plot: Annotated[Path | None, typer.Option(help="An SVG or PNG file to draw.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(folder), rounds)
    ratios = targets(figures)
    report(figures, ratios)
    if plot:
        plot_ratios(ratios, plot, f"Packed ResNet-18s on {processor_name()}, 224×224")


if __name__ == "__main__":
    typer.run(main)
