"""Launch every kernel on awkward sizes, for tools/sanitize.sh. Fails if one is left out or wrong.

Inputs and references stay on the CPU, so that the sanitizer sees little but qnet's kernels.
"""

import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import qnet
from qnet.files import shipped
from qnet.geometry import Window
from qnet.gpu import Kernel, kernels
from qnet.gpu.context import architecture
from qnet.gpu.kernels.convolution import forms_for
from qnet.models import resnet
from qnet.ops import reference

NEEDED_BY = {"wgmma": ["conv_wgmma"], "mma": ["conv_mma", "conv_steps", "stem"]}  # their sources
SAME = Window((3, 3), padding=(1, 1, 1, 1))
CONVOLUTIONS = (  # channels and filters of a group, groups, size, window, pad value, dtype
    (64, 64, 1, (7, 5), SAME, 0, torch.bfloat16),
    (512, 72, 1, (3, 3), SAME, -1, torch.float16),
    (700, 24, 1, (5, 4), SAME, 1, torch.float32),
    (33, 5, 3, (9, 8), Window((2, 3), (2, 1), (3, 0, 1, 2), (2, 3)), 1, torch.float64),
    (1, 1, 1, (1, 1), Window(), 0, torch.float32),
)


def compare(
    name: str, *arguments: Any, outputs: list[Tensor], tolerance: float = 0, **form: str
) -> None:
    """The first output must be within that share of the reference's norm."""
    on_gpu = [_on_gpu(argument) for argument in arguments]
    results = [torch.empty_like(out, device="cuda") for out in outputs]
    getattr(kernels, name)(*on_gpu, *results, **form)
    getattr(reference, name)(*arguments, *outputs)
    actual, expected = results[0].cpu(), outputs[0]
    if tolerance and (actual - expected).double().norm() <= tolerance * expected.double().norm():
        return
    if not torch.equal(actual, expected):
        sys.exit(f"{name} {form} differs from its reference")


def _on_gpu(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_on_gpu, value))
    return value.cuda() if isinstance(value, Tensor) else value


def images(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def activations(dtype: torch.dtype, count: int) -> None:
    x, grad, out = (torch.randn(count).to(dtype) for _ in range(3))
    levels = torch.tensor(0.25), -4, 3
    compare("sign", x, outputs=[out])
    compare("unit_quantize", x, 3, outputs=[out])
    compare("clip_gradient", x, grad, -1, 1, outputs=[out])
    compare("polynomial_gradient", x, grad, outputs=[out])
    compare("uniform_quantize", x, *levels, outputs=[out])
    compare("uniform_gradients", x, grad, *levels, True, outputs=[out, torch.empty(())])


def convolutions(form: str) -> None:
    for number, (channels, filters, groups, size, window, pad, dtype) in enumerate(CONVOLUTIONS):
        layout = torch.contiguous_format if number in (2, 4) else torch.channels_last
        x, weight, out = (
            torch.randn(shape).to(dtype, memory_format=layout)
            for shape in (
                (3, groups * channels, *size),
                (groups * filters, channels, *window.kernel),
                (3, groups * filters, *window.output_size(*size)),
            )
        )
        wide = torch.promote_types(dtype, torch.float32)
        scale, bias = (torch.randn(len(weight), dtype=wide) if number % 2 else None for _ in "ab")
        options = window, groups, pad
        compare("binary_conv2d", x, weight, scale, bias, *options, outputs=[out], form=form)


def around_signs(dtype: torch.dtype, channels: int) -> None:
    x, grad, out = (images(dtype, 5, channels, 7, 9) for _ in range(3))
    shift, halved = torch.randn(channels), images(dtype, 5, channels, 4, 5)
    bits = torch.empty(5, 7, 9, (channels + 63) // 64, dtype=torch.int64)
    compare("pack_shifted", x, shift, outputs=[bits])
    compare("unpack_signs", bits, outputs=[out])
    compare("halve", x, outputs=[halved])
    for carried in (None, x, halved):
        compare("sign_gradients", x, shift, grad, carried, 1.0, True, outputs=[out, shift.clone()])


def batch_norms(dtype: torch.dtype, channels: int) -> None:
    y, shortcut, grad, out = (images(dtype, 5, channels, 7, 9) for _ in range(4))
    moments, near = torch.empty(2, channels), partial(compare, tolerance=1e-3)
    near("moments", y, outputs=[moments])
    for vectors, addend in (torch.randn(5, channels), shortcut), (torch.randn(2, channels), None):
        chain = y, addend, moments, list(vectors), 1e-5, addend is None
        near("normalize", *chain, outputs=[out])
        near("activation_gradients", grad, *chain, outputs=[out, sums := vectors.clone()])
        near("norm_gradient", grad, y, moments, vectors[0], sums, 1e-5, outputs=[out])
    running = [*torch.ones(2, channels).cuda(), torch.tensor(0).cuda()]
    kernels.track_moments(moments.cuda(), 9, 0.1, *running)


def stems(dtype: torch.dtype, channels: int, height: int, width: int) -> None:
    x, weight = images(torch.float32, 2, channels, height, width), torch.randn(64, channels, 7, 7)
    pooled = images(dtype, 2, 64, (height + 3) // 4, (width + 3) // 4)
    places, moments = torch.empty_like(pooled, dtype=torch.uint8), torch.empty(2, 64)
    vectors, near = torch.randn(2, 64), partial(compare, tolerance=1e-3)
    near("stem", x, weight, vectors[0], outputs=[pooled])
    near("stem_pool", x, weight, vectors[0], outputs=[pooled, places, moments])
    inputs = x, weight, pooled, places, moments, vectors[0], vectors, 1e-5
    near("stem_gradient", *inputs, outputs=[weight.clone()])


def packed_model() -> None:
    units = resnet(20, 10, "cifar", "react", width=4.5).get_submodule("stage1").eval()
    x = torch.randn(3, 72, 5, 7)
    with tempfile.TemporaryDirectory() as folder:
        model = qnet.load(qnet.export(units, x, Path(folder, "m.qnet")).path, "cuda")
    if not np.array_equal(model(x.numpy()), model.graph.evaluate(x.numpy())):
        sys.exit("a packed model differs from the NumPy evaluator")


def main() -> None:
    launched, launch = set(), Kernel.__call__

    def record(kernel: Kernel, *values: Any, **shape: Any) -> None:
        launched.add(kernel.name)
        launch(kernel, *values, **shape)

    Kernel.__call__ = record  # type: ignore[method-assign, assignment]
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        for count in (1, 2051):
            activations(dtype, count)
    for dtype, channels in (torch.bfloat16, 72), (torch.float32, 128):
        around_signs(dtype, channels)
        batch_norms(dtype, channels)
    forms = forms_for(architecture(torch.device("cuda", 0)))
    for form in forms:
        convolutions(form)
    packed_model()
    if "mma" in forms:
        stems(torch.bfloat16, 3, 61, 38)
        stems(torch.float16, 1, 5, 70)

    absent = [part for form, parts in NEEDED_BY.items() if form not in forms for part in parts]
    sources = (p for p in shipped("cuda").glob("*.cu") if not p.stem.startswith(tuple(absent)))
    text = "".join(path.read_text("utf-8") for path in sources)
    every = set(re.findall(r"__global__ void\s+(?:\w+BOUNDS\s+)?(\w+)", text))
    if missing := every - launched:
        sys.exit(f"never launched: {', '.join(sorted(missing))}")
    print(f"{len(launched)} kernels launched, each in line with its reference")


if __name__ == "__main__":
    main()
