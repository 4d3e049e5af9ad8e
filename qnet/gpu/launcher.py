"""`Kernel`: a CUDA function whose every launch is checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from operator import call
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from qnet.errors import ArgumentError, DeviceError, KernelError, first_line
from qnet.gpu import arguments, faults
from qnet.gpu.arguments import Extent
from qnet.gpu.captures import beside_captures
from qnet.gpu.compiler import compile_source
from qnet.gpu.context import activated, architecture, driver, launch_stream
from qnet.gpu.parameters import Parameter, check_declared, check_signature, struct_format
from qnet.memory import debugging
from qnet.memory.blocks import note_use, side_leases
from qnet.memory.launches import describe_launch, guarded_launch, refuse_capture

_UNGUARDED: AbstractContextManager[dict[str, int]] = nullcontext({})


class Kernel:
    """An `extern "C" __global__` function, compiled at its first launch on each GPU.

    `parameters` lists the function's parameters in order: a torch dtype for a pointer, a NumPy
    type for a scalar. `constants` become macros, and `options` go to NVRTC. Every tensor must be
    dense and start at a multiple of `alignment` bytes. `outputs` names the tensors that the kernel
    fills completely, which debug mode poisons first. `shared_bytes` is the size of its `extern
    __shared__` array. With `only_architecture`, it may use what only that one has, such as sm_90a.
    """

    def __init__(
        self,
        source: str,
        name: str,
        parameters: Mapping[str, Parameter],
        *,
        constants: Mapping[str, int | str] | None = None,
        options: Sequence[str] = (),
        min_architecture: int = 0,
        alignment: int = 1,
        outputs: Collection[str] = (),
        shared_bytes: int = 0,
        only_architecture: int | None = None,
    ) -> None:
        if not isinstance(source, str):
            raise ArgumentError(f"source must be CUDA code as text, not {type(source).__name__}")
        if isinstance(options, str):
            raise ArgumentError(f"options must be a list of strings, such as [{options!r}]")
        check_declared(parameters)
        outputs = [outputs] if isinstance(outputs, str) else outputs
        if unknown := set(outputs) - parameters.keys():
            raise ArgumentError(f"kernel {name} has no parameter {min(unknown)!r} for an output")
        self.source, self.name, self.parameters = source, name, dict(parameters)
        self.min_architecture, self.alignment, self.outputs = min_architecture, alignment, outputs
        self.shared_bytes, self.only_architecture = shared_bytes, only_architecture
        self._options = [*options, *(f"-D{k}={v}" for k, v in (constants or {}).items())]
        self._converters = [arguments.converter(*item, alignment) for item in parameters.items()]
        self._pointers = [
            i for i, p in enumerate(parameters.values()) if isinstance(p, torch.dtype)
        ]
        self._functions: dict[torch.device, Any] = {}

    def compile(self, architecture: int) -> bytes:
        """The cubin for a compute capability such as 90. No GPU is needed.

        It also checks the name and the declared parameters against the source.
        """
        if not isinstance(architecture, Integral):
            raise ArgumentError(f"an architecture is a number such as 90, not {architecture!r}")
        if not self.supports(architecture):
            needed = self.only_architecture or self.min_architecture
            raise DeviceError(f"{self.name} needs sm_{needed}, not sm_{architecture}")
        target = f"{architecture}a" if self.only_architecture else architecture
        signatures, cubin = compile_source(self.source, self.name, target, self._options)
        if signatures:  # They come from the PTX. Without any, loading finds a wrong name.
            self._check_against(signatures)
        return cubin

    def supports(self, architecture: int) -> bool:
        is_new_enough = architecture >= self.min_architecture
        return is_new_enough and self.only_architecture in (None, architecture)

    def __call__(self, *values: Any, blocks: Extent, threads: Extent) -> None:
        """Launch in the order of torch's current stream. Zero blocks do nothing."""
        try:
            if len(values) != len(self.parameters):
                raise ArgumentError(f"takes {', '.join(self.parameters)}; got {len(values)} values")
            raw = list(map(call, self._converters, values))
            grid, block = arguments.launch_shape(blocks, threads)
            tensors = [values[i] for i in self._pointers if values[i] is not None]
            device = arguments.common_device(tensors)
        except ArgumentError as error:
            raise ArgumentError(f"kernel {self.name}: {error}") from None
        if 0 in grid:
            return
        function = self._functions.get(device) or self._load(device)
        send = function.prepared_async_call
        if is_guarded := debugging.is_debugging():
            refuse_capture(device)
            with faults.explaining_faults():  # An earlier fault is not this kernel's.
                torch.cuda.synchronize(device)
        try:
            guard = (
                guarded_launch(self.name, self._named(values), self.outputs)
                if is_guarded
                else _UNGUARDED
            )
            with guard as addresses, launch_stream(device) as stream:
                if addresses:
                    raw = list(map(addresses.get, self.parameters, raw))
                send(grid, block, stream, *raw, shared_size=self.shared_bytes)
        except (driver().Error, RuntimeError) as error:
            if not isinstance(error, driver().Error) and not faults.is_fault(error):
                raise
            context = describe_launch(self.name, self._named(values))
            raise faults.fault(f"{first_line(error)}\nat {context}") from error
        if stream is not None or side_leases:
            note_use(tensors)

    def unchecked(self, device: torch.device, grid: Extent, block: Extent) -> Callable[[Any], None]:
        """What launches it on the default stream, given a tuple of addresses and scalars."""
        function, shared = self._functions[device], self.shared_bytes
        # PyCUDA's prepared calls come down to this, but take twice as long on the way.
        launch, pack = function._launch_kernel, Struct(function.arg_format).pack
        return lambda values: launch(grid, block, pack(*values), shared, None)

    def _check_against(self, signatures: Mapping[str, Sequence[str]]) -> None:
        if self.name not in signatures:
            raise KernelError(
                f'the source has no `extern "C" __global__` function {self.name}. '
                f"Its kernels: {', '.join(signatures)}"
            )
        try:
            check_signature(self.parameters, signatures[self.name])
        except ArgumentError as error:
            raise ArgumentError(f"kernel {self.name}: {error}") from None

    def _named(self, values: Sequence[Any]) -> dict[str, Tensor]:
        pairs = zip(self.parameters, values, strict=True)
        return {name: value for name, value in pairs if isinstance(value, Tensor)}

    def _load(self, device: torch.device) -> Any:
        cubin, failure = self.compile(architecture(device)), driver().Error
        try:
            with activated(device), beside_captures():
                function = driver().module_from_buffer(cubin).get_function(self.name)
                function.prepare("".join(map(struct_format, self.parameters.values())))
                if self.shared_bytes:
                    limit = driver().function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                    function.set_attribute(limit, self.shared_bytes)
        except failure as error:
            raise faults.fault(f"kernel {self.name} failed to load on {device}: {error}") from error
        faults.advise_at_exit(device)
        return self._functions.setdefault(device, function)
