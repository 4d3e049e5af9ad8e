"""What a user would deploy instead of a packed model: ResNet-18 in ONNX Runtime and OpenVINO."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

# Both libraries read these when they are imported, and then send no telemetry.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

import nncf
import onnxruntime
import openvino
import torch
from torch import Tensor, nn

from qnet.graph import Floats

VERSIONS = f"OpenVINO {openvino.__version__.split('-')[0]}, ONNX Runtime {onnxruntime.__version__}"


def conv_bn(channels_in: int, channels_out: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels_in, channels_out, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out))


class FloatBlock(nn.Module):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        stride = channels_out // channels_in
        first, second = (
            conv_bn(channels_in, channels_out, 3, stride),
            conv_bn(channels_out, channels_out, 3),
        )
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = conv_bn(channels_in, channels_out, 1, 2) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def float_resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(FloatBlock, widths, widths[1:]), *head).eval()


def write_models(calibration: Tensor, folder: Path) -> None:
    """The float network as ONNX, and NNCF's int8 form of it."""
    example, path = calibration[:1], folder / "float.onnx"
    torch.onnx.export(float_resnet18(), (example,), path, input_names=["x"], verbose=False)
    images = nncf.Dataset([image[None].numpy() for image in calibration])
    int8 = nncf.quantize(openvino.Core().read_model(path), images, subset_size=len(calibration))
    openvino.save_model(int8, folder / "int8.xml", compress_to_fp16=False)


def onnx_runtime_float(folder: Path, x: Floats) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "float.onnx", options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"x": x})


def openvino_int8(folder: Path, x: Floats, isa: str | None = None) -> Callable[[], object]:
    """`isa` limits the instruction set, in a process that has not yet run a model."""
    if isa:
        os.environ["ONEDNN_MAX_CPU_ISA"] = isa
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(folder / "int8.xml", "CPU", options)
    layers = (op.get_rt_info() for op in model.get_runtime_model().get_ops())
    kernels = {i["primitiveType"].astype(str) for i in layers if i["layerType"] == "Convolution"}
    if not all("i8" in name.lower() and (isa or "").lower() in name for name in kernels or [""]):
        raise RuntimeError(f"OpenVINO's convolutions are not int8 in {isa or 'any set'}: {kernels}")
    return partial(model.create_infer_request().infer, x, share_inputs=True, share_outputs=True)
