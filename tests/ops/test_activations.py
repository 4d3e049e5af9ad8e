import pytest
import torch

from qnet import ops
from qnet.errors import ArgumentError
from qnet.nn import QActivation

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, ::2, :, 1:],
    "misaligned": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:0],
}
OPS = {
    "ste": ops.sign,
    "narrow": lambda x: ops.sign(x, 0.3),
    "polynomial": lambda x: ops.sign(x, 1.0, True),
    **{f"{k} bits": lambda x, k=k: ops.unit_quantize(x, k) for k in (2, 8, 24, 25, 31)},
}


def value_and_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, grad)[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sign_of_special_values(device, dtype):
    denormal = torch.finfo(dtype).tiny / 4
    values = [-1, -0.0, 0, 1, denormal, -denormal, torch.inf, -torch.inf, torch.nan]
    y = QActivation()(torch.tensor(values, dtype=dtype).to(device))
    assert y.dtype == dtype
    assert y.tolist() == [-1, 1, 1, 1, 1, -1, 1, -1, -1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ste", [0, 3, 3, 3, 3, 3, 0]),
        ("narrow", [0, 0, 0, 3, 3, 0, 0]),
        ("polynomial", [0, 0, 3, 6, 4.5, 0, 0]),
        ("2 bits", [0, 0, 0, 3, 3, 3, 0]),
    ],
)
def test_surrogate_gradients(device, name, expected):
    x = torch.tensor([-1.5, -1, -0.5, 0, 0.25, 1, 1.5], device=device)
    assert value_and_gradient(OPS[name], x, torch.full_like(x, 3))[1].tolist() == expected


@pytest.mark.parametrize("bits", [2, 3, 8, 24, 25, 31])
def test_k_bits_follow_the_formula(device, bits):
    x = torch.cat([torch.rand(1000) * 1.4 - 0.2, torch.tensor([0, 0.5, 1])])
    n, values = 2**bits - 1, x.numpy().astype("float64" if bits > 24 else "float32")
    expected = ((values.clip(0, 1) * n).round() / n).astype("float32")
    assert QActivation(bits)(x.to(device)).tolist() == expected.tolist()


def test_32_bits_is_the_identity():
    x = torch.randn(5)
    assert QActivation(32)(x) is x


@pytest.mark.parametrize("bits", [0, 33, 1.5, "1", True])
def test_bad_widths_are_refused(bits):
    with pytest.raises(ArgumentError, match="from 1 to 32"):
        QActivation(bits)


def test_a_width_that_no_kernel_has_is_refused():
    with pytest.raises(ArgumentError, match="from 1 to 31"):
        ops.unit_quantize(torch.ones(1), 32)


@pytest.mark.parametrize(
    ("function", "of_x", "of_grad"),
    [
        (ops.sign, [0, 0, 0], [0, 1, 1]),
        (OPS["polynomial"], [0, 6, -6], [0, 1, 1.5]),
        (OPS["2 bits"], [0, 0, 0], [0, 0, 1]),
        (lambda x: ops.uniform_quantize(x, x.new_tensor(0.25), -4, 3, True), [0, 0, 0], [0, 1, 1]),
    ],
)
def test_surrogate_gradients_have_their_own(device, function, of_x, of_grad):
    x = torch.tensor([-1.5, -0.5, 0.25], device=device, requires_grad=True)
    grad = torch.full_like(x, 3, requires_grad=True)
    (first,) = torch.autograd.grad(function(x), x, grad, create_graph=True)
    assert torch.equal(first, value_and_gradient(function, x, grad)[1])
    second = torch.autograd.grad(first.sum(), (x, grad), materialize_grads=True)
    assert [values.tolist() for values in second] == [of_x, of_grad]


def test_integers_are_refused():
    with pytest.raises(ArgumentError, match="floating-point"):
        QActivation()(torch.arange(3))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_equal_the_reference(dtype, layout):
    x = torch.randn(5, 7, 33, 13, device="cuda").to(dtype)
    x[1, 0, 0, :7] = torch.tensor([-1, -0.0, 1, 0.3, torch.inf, -torch.inf, torch.nan])
    x = LAYOUTS[layout](x)
    grad = torch.randn(x.shape, device="cuda").to(dtype)
    for function in OPS.values():
        actual = value_and_gradient(function, x, grad)
        with ops.use_backend("reference"):
            expected = value_and_gradient(function, x, grad)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("op", "options"), [(torch.ops.qnet.sign, (1.0, True)), (torch.ops.qnet.unit_quantize, (4,))]
)
def test_opcheck(device, op, options):
    x = torch.randn(2, 3, 4, 4, device=device, requires_grad=True)
    assert set(torch.library.opcheck(op, (x, *options)).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_uniform_kernels_equal_the_reference(dtype, layout):
    x = torch.randn(5, 7, 33, 13, device="cuda").to(dtype)
    x[1, 0, 0, :5] = torch.tensor([-1, 0, 0.125, 0.375, 0.75])  # ties, and the ends of the clip
    x = LAYOUTS[layout](x).detach().requires_grad_()
    grad = torch.randn(x.shape, device="cuda").to(dtype)

    def run(step, *options):
        step = torch.tensor(step, device="cuda", requires_grad=True)
        y = ops.uniform_quantize(x, step, *options)
        return y, *torch.autograd.grad(y, (x, step), grad)

    for options in [(0.25, -4, 3, True), (0.013, 0, 255, True), (0.25, 0, 3, False)]:
        actual = run(*options)
        with ops.use_backend("reference"):
            expected = run(*options)
        torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=0)
        torch.testing.assert_close(actual[2], expected[2], rtol=1e-5, atol=1e-3)  # a float sum


def test_opcheck_uniform(device):
    x, step = (t.to(device).requires_grad_() for t in (torch.randn(2, 3, 4, 4), torch.tensor(0.3)))
    results = torch.library.opcheck(torch.ops.qnet.uniform_quantize, (x, step, -4, 3, True))
    assert set(results.values()) == {"SUCCESS"}
