"""Quantizers: their interface, the shipped methods, calibration, and choosing one by name."""

from qnet.nn.quantizers.base import FLOAT_BITS, BinaryQuantizer, Encoded, Quantizer, magnitude_of
from qnet.nn.quantizers.calibration import Calibrated, Stage
from qnet.nn.quantizers.catalogue import (
    BiReal,
    DoReFaActivation,
    DoReFaWeight,
    LsqActivation,
    LsqWeight,
    Pact,
    Shifted,
    StraightThrough,
    SymmetricWeight,
    TernaryWeight,
    XnorWeight,
)
from qnet.nn.quantizers.registry import Choice, Site, make_quantizer, register_quantizer

__all__ = [
    "FLOAT_BITS",
    "BiReal",
    "BinaryQuantizer",
    "Calibrated",
    "Choice",
    "DoReFaActivation",
    "DoReFaWeight",
    "Encoded",
    "LsqActivation",
    "LsqWeight",
    "Pact",
    "Quantizer",
    "Shifted",
    "Site",
    "Stage",
    "StraightThrough",
    "SymmetricWeight",
    "TernaryWeight",
    "XnorWeight",
    "magnitude_of",
    "make_quantizer",
    "register_quantizer",
]
