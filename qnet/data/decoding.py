"""A worker's part of a streamed batch: taking images from the cache, or decoding them."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from qnet.data.cache import HostCache
from qnet.data.crops import Draws, Integers, Pixels, RandomCrops, pixels_of
from qnet.data.nvjpeg import plain_jpeg
from qnet.data.split import Split
from qnet.images import Preprocess

FILE_BYTES = 2**17  # of JPEG files that a batch may pass to the GPU, for each of its images
_DECODED_BYTES = 2**20  # that those may take there, likewise


class Source(NamedTuple):
    """What is streamed: uint8 HWC images or, without `preprocess`, a user's own float inputs."""

    split: Split
    preprocess: Preprocess | None
    crops: RandomCrops | None
    input_shape: tuple[int, ...]


class Job(NamedTuple):
    """A step's batch. Its arrays have a row for each position in the batch."""

    slot: int  # of the shared buffers
    indices: Integers
    draws: Draws  # for the crops
    seed: int  # for a user's Dataset
    is_on_gpu: NDArray[np.bool_]  # and so not the worker's concern
    is_for_gpu: NDArray[np.bool_]  # to decode, if it is a plain JPEG and not in the cache


@dataclass
class Done:
    """What became of a job's images, by their positions in the batch."""

    job: Job
    ready: list[int] = field(default_factory=list)  # in the order of the slot's images
    files: dict[int, slice] = field(default_factory=dict)  # within the slot's files
    gpu_bytes: int = 0  # that those files decode to
    problems: dict[int, str] = field(default_factory=dict)
    decoded: int = 0  # images, by the worker
    seconds: float = 0  # for the whole job


@dataclass(frozen=True)
class Decoder(Dataset[Done]):
    """Does jobs, and leaves the results in a slot of `images` and of `files`, which are shared."""

    source: Source
    cache: HostCache
    images: NDArray[Any]
    files: Pixels

    def __getitem__(self, job: Job) -> Done:
        done, start = Done(job), time.perf_counter()
        with _seeded(job.seed):
            for position in np.flatnonzero(~job.is_on_gpu).tolist():
                index, draws = int(job.indices[position]), job.draws[position]
                if (image := self._from_cache(index, draws)) is not None:
                    self._deliver(done, position, image)
                elif not (job.is_for_gpu[position] and self._pass_to_gpu(done, position)):
                    fit = partial(self._decode, draws, index)
                    self._deliver(done, position, self.source.split.attempt(fit, index))
                    done.decoded += 1
        done.seconds = time.perf_counter() - start
        return done

    def load(self, index: int, draws: Draws, seed: int) -> NDArray[Any] | str:
        """One image, past the cache, or what is wrong with it."""
        with _seeded(seed):
            return self.source.split.attempt(partial(self._decode, draws, None), index)

    def _deliver(self, done: Done, position: int, image: NDArray[Any] | str) -> None:
        if isinstance(image, str):
            done.problems[position] = image
        else:
            self.images[done.job.slot, len(done.ready)] = image
            done.ready.append(position)

    def _from_cache(self, index: int, draws: Draws) -> Pixels | None:
        if (shape := self.cache.shape(index)) is None:
            return None
        if (crops := self.source.crops) is None:
            return self.cache.rows(index, shape, 0, shape[0])
        top, left, height, width = crops.boxes(np.array(shape[:2]), draws).tolist()
        return crops.resize(self.cache.rows(index, shape, top, height)[:, left : left + width])

    def _pass_to_gpu(self, done: Done, position: int) -> bool:
        job, files, crops = done.job, self.files[done.job.slot], self.source.crops
        start = next((place.stop for place in reversed(done.files.values())), 0)
        index, room = job.indices[position], len(files) - start
        jpeg = plain_jpeg(self.source.split, index, crops, room) if crops else None
        if not jpeg or done.gpu_bytes + jpeg.decoded_bytes > _DECODED_BYTES * len(job.indices):
            return False
        done.files[position] = place = slice(start, start + len(jpeg.content))
        done.gpu_bytes += jpeg.decoded_bytes
        files[place] = jpeg.content
        return True

    def _decode(self, draws: Draws, key: int | None, image: Any) -> NDArray[Any]:
        """The image as a batch holds it. With a `key`, what was decoded is offered to the cache."""
        _, preprocess, crops, _ = self.source
        if crops:
            picture = crops.decode(image)
            if key is not None and self.cache.has_room and crops.is_modest(picture):
                self.cache.add(key, pixels_of(picture))
            return crops.of(picture, draws)
        pixels = preprocess.fit(image) if preprocess else np.asarray(image)
        if key is not None:
            self.cache.add(key, pixels)
        return pixels


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every generator that a user's Dataset may draw from, and restore them afterwards."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        setters: Any = random.seed, np.random.seed, torch.default_generator.manual_seed
        for setter, own in zip(
            setters, np.random.SeedSequence(seed).generate_state(3), strict=True
        ):
            setter(int(own))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
