"""The plain-torch definition of every kernel. `qnet.gpu.kernels` has the same functions.

Each writes into `out`, so that both back ends return the same layout.
"""

from qnet.ops.reference.activations import (
    clip_gradient,
    polynomial_gradient,
    sign,
    uniform_gradients,
    uniform_quantize,
    unit_quantize,
    widen,
)
from qnet.ops.reference.convolution import binary_conv2d, packed_conv2d, pad
from qnet.ops.reference.norm import (
    activation_gradients,
    moments,
    norm_gradient,
    normalize,
    track_moments,
)
from qnet.ops.reference.signs import halve, pack_shifted, sign_gradients, unpack_signs
from qnet.ops.reference.stems import stem, stem_gradient, stem_pool

__all__ = [
    "activation_gradients",
    "binary_conv2d",
    "clip_gradient",
    "halve",
    "moments",
    "norm_gradient",
    "normalize",
    "pack_shifted",
    "packed_conv2d",
    "pad",
    "polynomial_gradient",
    "sign",
    "sign_gradients",
    "stem",
    "stem_gradient",
    "stem_pool",
    "track_moments",
    "uniform_gradients",
    "uniform_quantize",
    "unit_quantize",
    "unpack_signs",
    "widen",
]
