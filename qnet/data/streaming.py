"""Streaming training batches: forked workers read ahead, and the GPU decodes beside them."""

import functools
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from qnet.data.cache import Gather, HostCache
from qnet.data.crops import Integers
from qnet.data.decoding import FILE_BYTES, Decoder, Done, Job, Source
from qnet.data.nvjpeg import Decoding, GpuDecoder, can_decode_on
from qnet.data.order import Order
from qnet.data.transfer import pinned, shared_array, to_device
from qnet.errors import DataError

_DECODING = 1  # a purpose of `Order.random`
_JOBS_AHEAD = 2  # for each worker
_MOST_SUBSTITUTES = 100  # tried for a batch in which every image is corrupt


@dataclass(frozen=True)
class Streaming:
    """How one rank streams. With no workers, the training process does their part."""

    workers: int
    cache: float = 0.0  # the share of the free host and GPU memory that decoded images may take
    use_gpu: bool = False  # to decode, where it can
    gather: Gather = lambda value: [value]


def stream(
    source: Source, order: Order, steps: range, settings: Streaming, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """The steps' images and labels on the device. Workers read across the ends of epochs."""
    split, preprocess, crops, input_shape = source
    workers = min(settings.workers, len(steps)) if hasattr(os, "fork") else 0
    slots, batch_size = _JOBS_AHEAD * workers + 2, order.batch_size // order.ranks
    shape = (*input_shape[1:], input_shape[0]) if preprocess else input_shape
    images = shared_array((slots, batch_size, *shape), np.uint8 if preprocess else np.float32)
    with ExitStack() as stack:
        cache = HostCache(settings.cache, max(workers, 1), settings.gather)
        stack.enter_context(closing(cache))
        side, gpu = None, None
        if device.type == "cuda":
            side = _side_stream(device)
            gpus = settings.gather(name := str(torch.cuda.get_device_properties(device).uuid))
            if settings.use_gpu and crops and can_decode_on(device, crops):
                gpu = GpuDecoder(crops, len(split), settings.cache / gpus.count(name), side)
        files = shared_array((slots, batch_size * FILE_BYTES if gpu else 0), np.uint8)
        decoder = Decoder(source, cache, images, files)
        results = _in_workers(decoder, _jobs(order, steps, slots, gpu), workers)
        if side:
            stack.enter_context(pinned(images, device))  # after the fork, which hides pinned pages
        if gpu:
            stack.enter_context(pinned(files, device))
            stack.enter_context(closing(gpu))
        for done, decoding in _decoding_ahead(decoder, results, gpu, max(workers, 1)):
            batch = _upload(decoder, done, device, side)
            if gpu:
                _finish_on_gpu(decoder, done, decoding, batch, gpu)
            batch, indices = _replace_corrupt(decoder, done, batch)
            yield batch, to_device(split.labels[indices], device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """For copying and decoding during a step. Its priority keeps it apart from a capture's."""
    return torch.cuda.Stream(device, priority=-1)


def _jobs(order: Order, steps: range, slots: int, gpu: GpuDecoder | None) -> Iterator[Job]:
    for step in steps:
        indices, random = order.indices(step), order.random(step, _DECODING)
        draws, seed = random.random((len(indices), 4)), int(random.integers(2**63))
        is_on_gpu = gpu.has(indices) if gpu else np.zeros(len(indices), bool)
        is_for_gpu = random.random(len(indices)) < (gpu.share_of_files() if gpu else 0)
        yield Job(step % slots, indices, draws, seed, is_on_gpu, is_for_gpu)


def _in_workers(decoder: Decoder, jobs: Iterator[Job], workers: int) -> Iterator[Done]:
    """Forked workers inherit the buffers and a user's Dataset, and need no `__main__` guard."""
    if not workers:
        return map(decoder.__getitem__, jobs)
    loader: DataLoader[Done] = DataLoader(
        decoder,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=lambda done: done,
        worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the model's
        prefetch_factor=_JOBS_AHEAD,
    )
    return iter(loader)


def _decoding_ahead(
    decoder: Decoder, results: Iterator[Done], gpu: GpuDecoder | None, workers: int
) -> Iterator[tuple[Done, Decoding | None]]:
    """Each result with the decoding of its files, once the GPU has been given the next one's."""
    waiting: deque[tuple[Done, Decoding | None]] = deque()
    for done in results:
        if gpu and done.decoded:
            gpu.note_workers_rate(workers * done.decoded / done.seconds)
        files = {n: decoder.files[done.job.slot, place] for n, place in done.files.items()}
        waiting.append((done, gpu.decode(files) if gpu and files else None))
        if not gpu or len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting


def _upload(
    decoder: Decoder, done: Done, device: torch.device, side: torch.cuda.Stream | None
) -> Tensor:
    """A batch with the worker's images in their positions. Their slot is then free."""
    slot = torch.from_numpy(decoder.images[done.job.slot])
    ready = slot[: len(done.ready)]
    if side:
        with torch.cuda.stream(side):
            ready = ready.to(device)
        ready.record_stream(torch.cuda.current_stream(device))
    batch = torch.empty_like(slot, device=device)
    return batch.index_copy_(0, to_device(np.array(done.ready, np.int64), device), ready)


def _finish_on_gpu(
    decoder: Decoder, done: Done, decoding: Decoding | None, batch: Tensor, gpu: GpuDecoder
) -> None:
    job, images = done.job, decoding.result() if decoding else {}
    gpu.crop_kept(batch, np.flatnonzero(job.is_on_gpu), job.indices, job.draws)
    if images:
        gpu.crop_decoded(batch, images, job.indices, job.draws)
    for position in done.files.keys() - images.keys():
        image = decoder.load(job.indices[position], job.draws[position], job.seed)
        if isinstance(image, str):
            done.problems[position] = image
        else:
            batch[position] = torch.tensor(image)


def _replace_corrupt(decoder: Decoder, done: Done, batch: Tensor) -> tuple[Tensor, Integers]:
    """The batch and its indices, with its other images standing in for the corrupt ones."""
    job, split = done.job, decoder.source.split
    if not done.problems:
        return batch, job.indices
    for _, problem in sorted(done.problems.items()):
        split.reject(problem)
    if len(good := np.setdiff1d(np.arange(len(batch)), list(done.problems))):
        sources = np.resize(good, len(batch))
        return batch[to_device(sources, batch.device)], job.indices[sources]
    for index in np.random.default_rng(job.seed).integers(len(split), size=_MOST_SUBSTITUTES):
        if not isinstance(image := decoder.load(index, job.draws[0], job.seed), str):
            return batch.copy_(torch.tensor(image)), np.full(len(batch), index)
        split.reject(image)
    raise DataError(f"{len(batch) + _MOST_SUBSTITUTES} images in a row are corrupt. One: {image}")


def _leave_signals_to_the_parent(_: int) -> None:
    """A terminal or a scheduler signals every process, but the trainer must finish its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_the_parent, daemon=True).start()
