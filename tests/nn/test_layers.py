import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from qnet import QNetWarning, ops
from qnet.errors import ArgumentError
from qnet.models import resnet
from qnet.nn import BinaryQuantizer, QActivation, QConv2d, QLinear, RPReLU
from qnet.nn.diagnostics import warn_about_constant_signs
from qnet.nn.inference import evaluating, true_float32
from tests.helpers import signs


def test_layers_are_torch_layers_with_the_same_state():
    layer, twin = QConv2d(3, 4, 3, 2, 1, weight_bits=32, act_bits=32), nn.Conv2d(3, 4, 3, 2, 1)
    layer.load_state_dict(twin.state_dict())
    x = torch.randn(2, 3, 7, 7)
    assert torch.equal(layer(x), twin(x))
    assert isinstance(layer, nn.Conv2d)
    assert isinstance(QLinear(2, 3), nn.Linear)


def test_one_side_can_stay_float():
    x, layer = torch.randn(4, 6), QLinear(6, 3, act_bits=32)
    torch.testing.assert_close(layer(x), F.linear(x, signs(layer.weight).float(), layer.bias))
    x, layer = torch.randn(2, 3, 4, 4), QConv2d(3, 5, 3, padding=1, weight_bits=32, pad_value=-1)
    padded = F.pad(signs(x).float(), [1] * 4, value=-1)
    torch.testing.assert_close(layer(x), F.conv2d(padded, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_value": 2}, "0, 1 or -1"),
        ({"pad_value": 1, "act_bits": 32}, "1-bit activations"),
        ({"pad_value": 1, "padding_mode": "reflect"}, "conflicts"),
        ({"act_quantizer": "bireel"}, "Did you mean 'bireal'"),
        ({"weight_bits": 0}, "from 1 to 32"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        QConv2d(3, 3, 3, **options)


def test_layers_are_leaves_for_any_tracer():
    model = nn.Sequential(QConv2d(3, 4, 1), QActivation(2), nn.Flatten(), QLinear(4, 2))
    traced, x = fx.symbolic_trace(model), torch.randn(2, 3, 1, 1)
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["0", "1", "2", "3"]
    assert torch.equal(traced(x), model(x))


def test_rprelu_follows_its_formula():
    act = RPReLU(1)
    act.before.bias.data += 1
    act.after.bias.data += 10
    assert act(torch.tensor([[-5.0], [2.0]])).flatten().tolist() == [9, 13]


def test_a_sign_behind_a_relu_is_named():
    model = nn.Sequential(QLinear(4, 4), nn.ReLU(), QLinear(4, 4))
    with pytest.warns(QNetWarning, match="sign in 2 is never negative"):
        warn_about_constant_signs(model, (4,))


def test_evaluating_restores_each_mode_and_tf32():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).eval())
    before = torch.backends.cudnn.conv.fp32_precision
    with evaluating(model):
        assert not model[0].training
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert [m.training for m in model] == [True, False]
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_evaluating_forbids_bfloat16_products_on_the_cpu():
    """`torch.set_float32_matmul_precision("medium")` allows them."""
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    with evaluating(nn.Identity()):
        inside = matmul.fp32_precision
    after, matmul.fp32_precision = matmul.fp32_precision, before
    assert (inside, after) == ("ieee", "bf16")


@pytest.mark.parametrize("bits", [1, 4])
def test_a_gradient_penalty_reaches_the_weights(device, bits):
    layer = QConv2d(3, 4, 3, weight_bits=bits, act_bits=bits, device=device)
    x = torch.randn(2, 3, 5, 5, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"act_quantizer": "bireal"}, {"act_bits": 4}, {"act_bits": 4, "act_quantizer": "dorefa"}],
)
def test_every_mode_of_differentiation_knows_the_surrogates(device, options):
    layer, x = QConv2d(8, 4, 3, **options, device=device), torch.randn(2, 8, 4, 4, device=device)
    with true_float32(x.device), torch.enable_grad():
        layer(x)  # to calibrate
        direction, y = torch.randn_like(x), layer(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x)
        value, change = torch.func.jvp(lambda x: layer(x).sum(), (x.detach(),), (direction,))
        by_func = torch.func.grad(lambda x: layer(x).sum())(x.detach())
    assert slope.any()
    expected = y.sum(), (slope * direction).sum(), slope
    torch.testing.assert_close((value, change, by_func), expected, rtol=1e-4, atol=1e-4)


class Custom(BinaryQuantizer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("side", ["act_quantizer", "weight_quantizer"])
@pytest.mark.parametrize(
    "function", [torch.tanh, lambda x: 0.5 * ops.sign(x), lambda x: ops.sign(x) + 1, ops.sign]
)
def test_a_layer_computes_what_its_quantizer_says(fusing_device, side, function):
    layer = QConv2d(8, 4, 3, **{side: Custom(function)}, device=fusing_device)
    x = torch.randn(2, 8, 4, 4, device=fusing_device)
    expected = F.conv2d(layer.act_quantizer(x), layer.weight_quantizer(layer.weight), layer.bias)
    for training in (True, False):
        torch.testing.assert_close(layer.train(training)(x), expected, rtol=1e-4, atol=1e-4)


def test_a_hook_on_a_sign_is_obeyed():
    layer, x = QLinear(6, 3, bias=False), torch.randn(4, 6)
    plain = layer(x)
    layer.act_quantizer.register_forward_hook(lambda *call: 3 * call[-1])
    assert torch.equal(layer(x), 3 * plain)


class StridedPointwise(TorchDispatchMode):
    """Notes the channels of each such convolution's backward pass, where oneDNN can overrun."""

    def __init__(self):
        super().__init__()
        self.channels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution_backward.default:
            weight, stride = args[2], args[4]
            if weight.shape[2:] == (1, 1) and max(stride) > 1:
                self.channels.append(weight.shape[1])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"act_bits": 4, "weight_bits": 4},
        {"weight_bits": 32, "padding": 1, "pad_value": -1},
        {"act_bits": 32, "weight_bits": 32, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_a_strided_pointwise_layer_keeps_clear_of_onednn(options):
    layer, x = QConv2d(4, 8, 1, (2, 3), **options), torch.randn(5, 4, 9, 9)
    with StridedPointwise() as seen:
        (y := layer(x.to(memory_format=torch.channels_last))).sum().backward()
    assert seen.channels == []
    layer.stride = 1, 1
    torch.testing.assert_close(y, layer(x)[:, :, ::2, ::3])


@pytest.mark.parametrize("block", ["basic", "preact"])
def test_a_narrow_resnet_keeps_clear_of_onednn(block):
    model = resnet(8, 3, "cifar", block, 32, 32, width=0.5, in_channels=1)
    with StridedPointwise() as seen:
        model.to(memory_format=torch.channels_last)(torch.randn(4, 1, 9, 9)).sum().backward()
    assert seen.channels == [16]
