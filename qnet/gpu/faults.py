"""A CUDA fault surfaces at some later call. This tells the user how to find its cause."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from qnet.errors import KernelError, QNetError, first_line
from qnet.memory.debugging import is_debugging
from qnet.text import say

ADVICE = (
    "A CUDA fault is reported late, so its cause may be an earlier kernel. Run again with "
    "QNET_DEBUG=1 (or memory.debug=true), which checks each launch and names the kernel and layer"
)
_SIGNS = ("CUDA error", "_STATUS_EXECUTION_FAILED")
_is_explained = False


def fault(message: str) -> KernelError:
    global _is_explained
    _is_explained = True
    return KernelError(message if is_debugging() else f"{message}\n{ADVICE}")


def is_fault(error: BaseException) -> bool:
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, QNetError)
    return is_foreign and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explaining_faults() -> Iterator[None]:
    """Turn a fault that torch reports into a `KernelError` with the advice."""
    try:
        yield
    except RuntimeError as error:
        if is_fault(error):
            raise fault(first_line(error)) from error
        raise


@cache
def advise_at_exit(device: torch.device) -> None:
    """In a user's own loop it is torch that raises the fault, and the advice must come last."""
    process = os.getpid()

    @atexit.register
    def advise() -> None:
        if os.getpid() == process and not _is_explained:
            try:
                torch.cuda.synchronize(device)
            except RuntimeError as error:
                say(f"qnet: {fault(first_line(error))}")
