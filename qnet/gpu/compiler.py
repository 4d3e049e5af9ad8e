"""CUDA source to a cubin, with NVRTC and a disk cache. Needs neither a GPU nor PyCUDA."""

import hashlib
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from qnet.errors import DeviceError, FileError, KernelError, QNetWarning
from qnet.files import cache_folder, shipped, write_bytes

INSTALL_NVRTC = "Install a CUDA build of torch, or run: pip install cuda-bindings nvidia-cuda-nvrtc"
_DIGEST_BYTES = 32


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC cannot be loaded ({error}). {INSTALL_NVRTC}") from error
    return major, minor


def compile_cubin(source: str, name: str, architecture: int | str, options: Sequence[str]) -> bytes:
    """`source` may include qnet's `.cuh` files. `name` stands for it in error messages."""
    flags = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "-lineinfo", *options]
    key = hashlib.sha256(repr((source, _headers(), flags, nvrtc_version())).encode()).hexdigest()
    entry = cache_folder() / f"{key}.bin"
    if cubin := _read_entry(entry):
        return cubin
    cubin = _run_nvrtc(source, name, flags)
    try:
        write_bytes(entry, hashlib.sha256(cubin).digest() + cubin)
    except FileError:
        advice = f"cannot cache kernels in {entry.parent}. Set QNET_CACHE_DIR to a writable folder"
        warnings.warn(advice, QNetWarning, stacklevel=1)
    return cubin


@cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(shipped("cuda").glob("*.cuh"))}


def _read_entry(entry: Path) -> bytes | None:
    """The cached cubin, unless missing or damaged. The driver does not check what it loads."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    digest, cubin = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _run_nvrtc(source: str, name: str, flags: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    headers = _headers()
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(), f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
            raise KernelError(f"{name} does not compile:\n{log.decode(errors='replace')}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
