"""The memory pool's back end on PyCUDA device memory."""

import os
from contextlib import suppress
from functools import partial

import torch

from qnet.errors import DeviceError
from qnet.gpu.captures import beside_captures, capture_of, has_died
from qnet.gpu.context import activated, driver, stream_handle
from qnet.memory.backend import DEFAULT_QUEUE, Allocation, Fence, Queue, Span

_inherited: list[Allocation] = []  # A forked child cannot use CUDA, not even to free.


class DeviceBackend:
    def __init__(self, device: torch.device) -> None:
        if (device.index or 0) >= torch.cuda.device_count():
            raise DeviceError(f"torch sees no GPU {device}. `qnet doctor` says why")
        driver()
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device, self._process = torch.device("cuda", index), os.getpid()

    def allocate(self, nbytes: int) -> Allocation:
        try:
            with activated(self.device), beside_captures():
                memory = driver().mem_alloc(nbytes)
        except (driver().MemoryError, OverflowError) as error:
            raise MemoryError from error
        return Allocation(int(memory), memory)

    def free(self, allocation: Allocation) -> None:
        if os.getpid() != self._process:
            _inherited.append(allocation)
            return
        with suppress(driver().Error), activated(self.device), beside_captures():
            allocation.handle.free()

    def current_queue(self) -> Queue:
        if os.getpid() != self._process:
            raise DeviceError("a forked process cannot use the GPU. Start it with `spawn`")
        if (stream := stream_handle(self.device)) == 0:
            return DEFAULT_QUEUE
        with activated(self.device):
            return Queue(stream, capture_of(stream))

    def is_default_queue(self) -> bool:
        return stream_handle(self.device) == 0

    def fence(self, queue: Queue) -> Fence:
        if queue.capture is not None:
            return partial(has_died, queue.capture)
        return _StreamFence(self.device, queue.stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty_torch_cache(self) -> None:
        torch.cuda.empty_cache()

    def as_tensor(self, span: Span) -> torch.Tensor:
        vars(span)["__cuda_array_interface__"] = span.interface
        return torch.as_tensor(span, device=self.device)


class _StreamFence:
    """An event in a stream. While the stream is being captured, recording it is put off."""

    def __init__(self, device: torch.device, handle: int) -> None:
        self._device, self._handle = device, handle
        self._event: torch.cuda.Event | None = None
        self()

    def __call__(self) -> bool:
        with activated(self._device), beside_captures():
            if capture_of(self._handle) is not None:
                return False
            if self._event is None:
                self._event = self._stream().record_event()
            return self._event.query()

    def _stream(self) -> torch.cuda.Stream:
        if self._handle == 0:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.ExternalStream(self._handle, self._device)
