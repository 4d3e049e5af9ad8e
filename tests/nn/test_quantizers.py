"""Each method's values and gradients against its formula."""

import numpy as np
import pytest
import torch

import qnet
from qnet import ops
from qnet.errors import ArgumentError, ConversionError
from qnet.nn import BinaryQuantizer, QActivation, QConv2d, QLinear, Quantizer, register_quantizer
from qnet.nn.quantizers import Site, Stage, make_quantizer
from qnet.nn.quantizers.calibration import as_one_pass
from tests.helpers import signs

W = torch.tensor([[-2.0, -0.5, 0.1, 1.0], [0.2, -0.2, 0.6, 0.0]])
G = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]])
WEIGHT_METHODS = [("ste", 1), ("bireal", 1), ("xnor", 1), ("ternary", 2)] + [
    (name, bits) for name in ("symmetric", "dorefa", "lsq") for bits in (2, 3, 8)
]


def build(choice, bits, role="weight", device="cpu"):
    shape = (2, 1) if role == "weight" else (4,)
    return make_quantizer(choice, Site(role, bits, shape)).to(device)


def check(quantizer, x, values, gradient, grad=G):
    device = next(quantizer.parameters(), x).device
    x = x.to(device, copy=True).requires_grad_()
    y = quantizer(x)
    y.backward(grad.to(device))
    np.testing.assert_allclose(y.detach().cpu(), values, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(x.grad.cpu(), gradient, rtol=1e-5, atol=1e-6)


def test_straight_through_window():
    check(build({"name": "STE", "window": 0.5}, 1), W, signs(W), [[0, 2, 3, 0], [5, 6, 0, 8]])


def test_bireal():
    check(build("bireal", 1), W, signs(W), G * (2 - 2 * W.abs()).clamp(min=0))


def test_xnor():
    alpha = torch.tensor([[0.9], [0.25]])
    through_alpha = (G * signs(W)).sum(1, keepdim=True) * W.sign() / 4
    check(build("xnor", 1), W, alpha * signs(W), G * alpha * (W.abs() <= 1) + through_alpha)


def test_rsign(device):
    quantizer, threshold = build("rsign", 1, "act", device), torch.tensor([0.0, -0.25, 0.5, 0.5])
    quantizer.threshold.data.copy_(threshold)
    gradient = G * (2 - 2 * (W - threshold).abs()).clamp(min=0)
    check(quantizer, W, [[-1, -1, -1, 1], [1, 1, 1, -1]], gradient)
    np.testing.assert_allclose(quantizer.threshold.grad.cpu(), -gradient.sum(0), rtol=1e-6)


def test_ternary():
    third = 1 / 3
    check(build("ternary", 2), W, [[-1.5, 0, 0, 1.5], [third, -third, third, 0]], G)


def test_symmetric():
    step = torch.tensor([[2 / 127], [0.6 / 127]])
    check(build(None, 8), W, step * torch.tensor([[-127, -32, 6, 64], [42, -42, 127, 0]]), G)
    check(build(None, 2), W, [[-1.8, 0, 0, 1.8], [0, 0, 0.5, 0]], G)


def test_dorefa_weight():
    w = W.clone().requires_grad_()
    smooth = w.tanh() / w.tanh().abs().max()
    values = 2 * ((smooth.detach() / 2 + 0.5) * 7).round() / 7 - 1
    check(build("dorefa", 3), W, values, torch.autograd.grad(smooth, w, G)[0])


def test_dorefa_activation():
    third = 1 / 3
    unsigned = [[0, 0, 0, 1], [third, 0, 2 * third, 0]]
    check(build("dorefa", 2, "act"), W, unsigned, [[0, 0, 3, 4], [5, 0, 7, 8]])
    signed = [[-1, -third, third, 1], [third, -third, third, third]]
    check(build({"name": "dorefa", "signed": True}, 2, "act"), W, signed, G * (W.abs() <= 1))


@pytest.mark.parametrize(
    ("signed", "values", "mask", "alpha_gradient"),
    [
        (False, [[0, 0, 1, 7], [2, 0, 6, 0]], [[0, 0, 1, 0], [1, 0, 1, 0]], 4),
        (True, [[-7, -5, 1, 7], [2, -2, 6, 0]], [[0, 1, 1, 0], [1, 1, 1, 1]], 4 - 1),
    ],
)
def test_pact(device, signed, values, mask, alpha_gradient):
    quantizer = build({"name": "pact", "signed": signed}, 3 + signed, "act", device)
    quantizer.enter(Stage.SETTLED)
    quantizer.alpha.data.fill_(0.7)
    check(quantizer, W, torch.tensor(values) / 10, G * torch.tensor(mask))
    assert quantizer.alpha.grad.item() == pytest.approx(alpha_gradient)


@pytest.mark.parametrize("role", ["weight", "act"])
def test_lsq(device, role):
    quantizer, step = build("lsq", 3, role, device), 0.3
    quantizer.enter(Stage.SETTLED)
    quantizer.log_step.data.fill_(np.log(step))
    levels = torch.tensor([[-4, -2, 0, 3], [1, -1, 2, 0]])
    inside = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]])
    check(quantizer, W, levels * step, G * inside)
    step_gradient = G * (levels - inside * W / step) / (4 * 3) ** 0.5
    step_gradient = step_gradient.sum(1) if role == "weight" else step_gradient.sum()
    np.testing.assert_allclose(quantizer.log_step.grad.cpu() * step, step_gradient, rtol=1e-4)


@pytest.mark.parametrize(("name", "bits"), WEIGHT_METHODS)
def test_weights_report_codes_and_keep_negative_levels(name, bits):
    layer = QLinear(200, 2, weight_bits=bits, weight_quantizer=name)
    layer.weight.data.normal_()
    values, (codes, scale, offset) = (
        layer.quantized_weight(),
        layer.weight_quantizer.encode(layer.weight),
    )
    torch.testing.assert_close(codes * scale + offset, values)
    assert 0 <= codes.min() < codes.max() < 2**bits
    assert values.min() < 0 < values.max()


@pytest.mark.parametrize(("name", "bits"), [("ternary", 2), ("symmetric", 4), ("lsq", 8)])
@pytest.mark.parametrize("has_gradients", [True, False])
def test_forward_mode_and_torch_func_get_the_surrogate_derivative(name, bits, has_gradients):
    quantizer, w = build(name, bits), (W / 2).requires_grad_()
    quantizer(W)
    (expected,) = torch.autograd.grad(quantizer(w), w, G)
    assert expected.all()
    with torch.set_grad_enabled(has_gradients):
        torch.testing.assert_close(torch.func.jvp(quantizer, (W / 2,), (G,))[1], expected)
    mapped = torch.func.grad(lambda w: (torch.vmap(quantizer)(w[None]) * G).sum())
    torch.testing.assert_close(mapped(W / 2), expected)


def test_a_scale_comes_from_the_data_once_and_is_signed_by_default():
    quantizer, x = build(None, 8, "act"), torch.tensor([[0.0, 1, 2, 12.7]])
    torch.testing.assert_close(quantizer(x), x)
    torch.testing.assert_close(quantizer(-2 * x), torch.tensor([[0, -2, -4, -12.8]]))
    quantizer.reset()
    with as_one_pass():
        quantizer(3 * x)
        quantizer(x)
    assert quantizer.grid(x)[0].item() == pytest.approx(0.3)


def test_few_bits_clip_outliers():
    x = torch.cat([torch.randn(9999), torch.tensor([30.0])])[None]
    assert (build(None, 4, "act")(x) - x).square().mean() < 0.1


def test_state_keeps_its_calibration_only_at_the_same_width():
    source = build(None, 4, "act")
    source(torch.randn(9, 4))
    for bits, is_kept in [(4, True), (3, False)]:
        target = build(None, bits, "act")
        target.load_state_dict(source.state_dict())
        assert target.is_calibrated == is_kept


def test_widths_are_independent_and_wide_ones_train(device):
    for weight_bits, act_bits in [(1, 8), (4, 1), (2, 32), (16, 12), (31, 31)]:
        layer = QConv2d(3, 4, 3, weight_bits=weight_bits, act_bits=act_bits, device=device)
        layer(torch.randn(2, 3, 5, 5, device=device)).square().sum().backward()
        assert (layer.weight_bits, layer.act_bits) == (weight_bits, act_bits)
        assert layer.weight.grad.isfinite().all()
        assert layer.weight.grad.any()


def test_a_users_scaled_signs_get_the_binary_kernels(conv_device):
    @register_quantizer("halves")
    class Halves(BinaryQuantizer):
        def magnitude(self, x):
            return x.new_tensor(0.5)

        def forward(self, x):
            return 0.5 * ops.sign(x)

    options = {"padding": 1, "pad_value": 1, "weight_quantizer": "xnor", "act_quantizer": "halves"}
    layer = QConv2d(8, 8, 3, **options, device=conv_device, dtype=torch.float64)
    x = torch.randn(2, 8, 4, 4, device=conv_device, dtype=torch.float64, requires_grad=True)
    plain = layer.float_product(layer.act_quantizer(x), layer.quantized_weight(), layer.bias)
    y, grad = layer(x), torch.randn_like(plain)
    assert layer.is_binary
    torch.testing.assert_close(y, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(z, (x, layer.weight), grad) for z in (y, plain))
    )


class Scaled(BinaryQuantizer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def magnitude(self, x):
        return self.factor

    def forward(self, x):
        return self.factor * ops.sign(x)


@pytest.mark.parametrize("role", ["weight_quantizer", "act_quantizer"])
@pytest.mark.parametrize("factor", [0.5, -0.5, torch.tensor(-0.5)])
def test_a_magnitude_may_be_a_number_or_turn_negative(tmp_path, role, factor):
    layer, x = QLinear(9, 3, bias=False, **{role: Scaled(factor)}), torch.randn(4, 9)
    expected = (factor * signs(x) @ signs(layer.weight).T).float()
    assert torch.equal(layer(x), expected)
    packed = qnet.load(qnet.export(torch.nn.Sequential(layer), x, tmp_path / "m.qnet").path)
    assert np.array_equal(packed(x.numpy()), expected)


def test_an_input_with_a_magnitude_for_each_channel_keeps_them():
    factors, x = torch.tensor([1.0, 2, 4]), torch.randn(5, 3)
    layer = QLinear(3, 3, bias=False, act_quantizer=Scaled(factors))
    assert torch.equal(layer(x).double(), factors * signs(x) @ signs(layer.weight).T)


def test_packing_asks_for_a_grid(tmp_path):
    class Rounding(Quantizer):
        bits = 2

        def forward(self, x):
            return x.clamp(0, 3).round()

    model = torch.nn.Sequential(QLinear(4, 2, act_quantizer=Rounding()))
    with pytest.raises(ConversionError, match="Rounding must define `grid"):
        qnet.export(model, torch.randn(2, 4), tmp_path / "m.qnet")


def test_bad_registrations_are_refused():
    with pytest.raises(ArgumentError, match="takes a name"):
        register_quantizer(Scaled)
    with pytest.raises(ArgumentError, match="'weight' or 'act'"):
        register_quantizer("scaled", "activation")


def test_a_standalone_activation_takes_a_method():
    assert QActivation(2, quantizer="pact")(torch.randn(99)).unique().numel() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_quantizer": "xnor", "weight_bits": 4}, "xnor needs weight_bits=1, not 4"),
        ({"weight_quantizer": "ternary"}, "ternary needs weight_bits=2"),
        ({"act_quantizer": "lsq"}, "2 bits or more"),
        ({"act_quantizer": "ternary", "act_bits": 2}, "not a quantizer for activations"),
        ({"weight_quantizer": "pact", "weight_bits": 4}, "not a quantizer for weights"),
        ({"act_quantizer": {"name": "ste", "widow": 2}}, "widow.*Its options: window"),
        ({"act_quantizer": {"name": "ste", "window": -1}}, "positive"),
        ({"act_quantizer": torch.nn.ReLU}, r"derive from qnet\.nn\.Quantizer"),
        ({"act_quantizer": torch.nn.ReLU()}, "ReLU must derive from"),
        ({"act_quantizer": torch.sign}, "sign must derive from"),
        ({"act_quantizer": Quantizer()}, "set `bits`"),
    ],
)
def test_impossible_combinations_are_refused_when_built(options, message):
    with pytest.raises(ArgumentError, match=message):
        QLinear(2, 2, **options)
