"""The compiled extension, or an error that says how to build it."""

from importlib import import_module
from typing import Any

from qnet.errors import DeviceError

_PLAN_VERSION = 2  # as in cpu/plan.h
_REMEDY = (
    "With a C++ compiler, run `pip install .` in the project's folder, or `pip install -e .` to "
    "work inside it"
)

try:
    native: Any = import_module("qnet._engine")
except ImportError as error:
    raise DeviceError(f"qnet's CPU engine is not built ({error}). {_REMEDY}") from error
if getattr(native, "PLAN_VERSION", None) != _PLAN_VERSION:
    raise DeviceError(f"qnet's CPU engine was built from other sources than these. {_REMEDY}")
