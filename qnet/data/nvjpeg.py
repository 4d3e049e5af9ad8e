"""Decoding JPEGs on the GPU beside the workers, through torchvision, and keeping them there."""

import io
import os
import re
import statistics
import struct
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from qnet.data.crops import FAST_FILTERS, Draws, Integers, Pixels, RandomCrops
from qnet.data.split import Split
from qnet.images import EncodedImage
from qnet.ops.backend import uses_kernels

Decoding = Future[dict[int, Tensor]]  # planar images by position, less those that nvJPEG refuses

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # Escaped bytes and restarts belong to a scan.
_END_OF_IMAGE, _HUFFMAN_TABLE = b"\xff\xd9", b"\xff\xc4"
_BASELINE_FRAME = struct.Struct(">HHBHH")  # marker, length, bits, height and width
_SAMPLINGS = (1, 1), (2, 1), (2, 2)  # of the luma: 4:4:4, 4:2:2 and 4:2:0
_MODELS_STEPS = 8  # by which the model has taken its memory, that of a CUDA graph included
_TIMED_BATCHES = 15
_FIRST_SHARE = 0.75  # of the files, until both sides have been timed


def can_decode_on(device: torch.device, crops: RandomCrops) -> bool:
    if not uses_kernels(device) or crops.preprocess.filter not in FAST_FILTERS:
        return False
    try:
        Image.new(crops.preprocess.mode, (64, 64)).save(file := io.BytesIO(), "JPEG")
        _decode([np.array(file.getbuffer())], crops, device)
    except Exception:  # torchvision is missing, lacks nvJPEG, or was built for another torch.
        return False
    return True


class PlainJpeg(NamedTuple):
    content: Pixels
    decoded_bytes: int


def plain_jpeg(split: Split, index: int, crops: RandomCrops, most_bytes: int) -> PlainJpeg | None:
    """An image's file, if it is small enough and nvJPEG reads it as the CPU would.

    That is an upright, grey or YCbCr JPEG of one unbroken scan, and too small to be reduced.
    """
    # Whatever goes wrong here, the CPU's decoder will meet it too, and explain it.
    with suppress(Exception), _open(split.images[index]) as file:
        header = Image.open(file, formats=["JPEG"])
        scan = file.tell()
        if _is_plain(header, crops) and file.seek(0, os.SEEK_END) <= most_bytes:
            file.seek(0)
            end = _MARKER.search(content := file.read(), scan)
            if end and end[0] == _END_OF_IMAGE and _has_sound_tables(header, content[:scan]):
                size = header.width * header.height * crops.preprocess.shape[0]
                return PlainJpeg(np.frombuffer(content, np.uint8, end.end()), size)
    return None


def _open(image: Any) -> BinaryIO:
    return io.BytesIO(image.content) if isinstance(image, EncodedImage) else Path(image).open("rb")


def _is_plain(header: Any, crops: RandomCrops) -> bool:
    luma, *chroma = (component[:3] for component in header.layer)
    return (
        header.mode in ("L", crops.preprocess.mode)
        and luma[1:] in _SAMPLINGS
        and chroma in ([], [(2, 1, 1), (3, 1, 1)])
        and header.info.get("adobe_transform", 1) == 1
        and header.getexif().get(ExifTags.Base.Orientation, 1) == 1
        and min(header.size) < 2 * crops.least_side
        and crops.is_modest(header)
    )


def _has_sound_tables(header: Any, start: bytes) -> bool:
    """Whether a file has Huffman tables, and libjpeg can decode one pixel with its header.

    nvJPEG would make do with the tables of an earlier file.
    """
    in_thumbnails = sum(segment.count(_HUFFMAN_TABLE) for _, segment in header.applist)
    frame = _BASELINE_FRAME.pack(0xFFC0, 8 + 3 * header.layers, 8, header.height, header.width)
    before, found, after = start.rpartition(frame)
    if not found or start.count(_HUFFMAN_TABLE) <= in_thumbnails:
        return False
    one_pixel = before + frame[:-4] + b"\0\1\0\1" + after + _END_OF_IMAGE
    try:
        Image.frombytes(header.mode, (1, 1), one_pixel, "jpeg", header.mode, "")
    except ValueError:
        return False
    return True


def _decode(files: Sequence[Pixels], crops: RandomCrops, device: torch.device) -> list[Tensor]:
    import torchvision

    mode = "GRAY" if crops.preprocess.mode == "L" else "RGB"
    return torchvision.io.decode_jpeg([torch.from_numpy(file) for file in files], mode, device)


class GpuDecoder:
    """Makes the crops of the files that workers pass on, and of the images that it has kept.

    A thread decodes on `stream` while the model trains. Of the `count` images, the first that fit
    in `share` of the GPU memory which the model leaves free are kept.
    """

    def __init__(
        self, crops: RandomCrops, count: int, share: float, stream: torch.cuda.Stream
    ) -> None:
        self._crops, self._share, self._stream = crops, share, stream
        self._places = np.zeros((count, 3), np.int64)  # offset, height and width, or zeros
        self._kept, self._used = torch.empty(0, dtype=torch.uint8, device=stream.device), 0
        self._thread = ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(stream,))
        self._batches = self._images = self._bytes = 0  # decoded so far
        self._own_rates: deque[float] = deque(maxlen=_TIMED_BATCHES)
        self._workers_rates: deque[float] = deque(maxlen=_TIMED_BATCHES)

    def has(self, indices: Integers) -> Any:
        """Whether each of these images is kept."""
        return self._places[indices, 1] > 0

    def share_of_files(self) -> float:
        """The share of the decoding at which the GPU and the workers finish together."""
        if min(len(self._own_rates), len(self._workers_rates)) < 3:
            return _FIRST_SHARE
        own, workers = (statistics.median(r.copy()) for r in (self._own_rates, self._workers_rates))
        return own / (own + workers)

    def note_workers_rate(self, images_a_second: float) -> None:
        self._workers_rates.append(images_a_second)

    def crop_kept(
        self, batch: Tensor, positions: Integers, indices: Integers, draws: Draws
    ) -> None:
        images = np.column_stack([positions, self._places[indices[positions]]])
        self._crops.resize_on_gpu(batch, self._kept, images, draws)

    def decode(self, files: dict[int, Pixels]) -> Decoding:
        """Start on a batch's files. The first ones it also finishes, ahead of a graph's capture."""
        decoding = self._thread.submit(self._timed, files)
        if self._batches < _MODELS_STEPS:
            wait([decoding])
        return decoding

    def crop_decoded(
        self, batch: Tensor, images: dict[int, Tensor], indices: Integers, draws: Draws
    ) -> None:
        positions = np.array(list(images))
        with torch.cuda.stream(self._stream):
            pixels, places = self._join(list(images.values()), indices[positions])
        self._stream.synchronize()  # nvJPEG has a stream of its own, and may reuse their memory.
        pixels.record_stream(torch.cuda.current_stream(batch.device))
        self._crops.resize_on_gpu(batch, pixels, np.column_stack([positions, places]), draws)

    def close(self) -> None:
        """Give the memory back, since torch would hold it for this stream alone."""
        self._thread.shutdown()
        del self._kept
        torch.cuda.empty_cache()

    def _timed(self, files: dict[int, Pixels]) -> dict[int, Tensor]:
        start = time.perf_counter()
        images = self._accepted(list(files.items()))
        self._own_rates.append(len(images) / (time.perf_counter() - start))
        return images

    def _accepted(self, files: list[tuple[int, Pixels]]) -> dict[int, Tensor]:
        """One file that nvJPEG refuses fails the whole call, so it is found by halving."""
        positions, contents = zip(*files, strict=True)
        with suppress(RuntimeError):
            images = _decode(contents, self._crops, self._stream.device)
            return dict(zip(positions, images, strict=True))
        half = len(files) // 2
        return self._accepted(files[:half]) | self._accepted(files[half:]) if half else {}

    def _join(self, images: list[Tensor], indices: Integers) -> tuple[Tensor, Integers]:
        """The images in one tensor, which is the cache if they fit, and their places in it."""
        shapes = np.array([image.shape for image in images])
        sizes = shapes.prod(1)
        places, size = np.column_stack([sizes.cumsum() - sizes, shapes[:, 1:]]), int(sizes.sum())
        flat = [image.view(-1) for image in images]
        self._count(len(images), size)
        if self._used + size > len(self._kept):
            return torch.cat(flat), places
        torch.cat(flat, out=self._kept[self._used : self._used + size])
        places[:, 0] += self._used
        self._places[indices], self._used = places, self._used + size
        return self._kept, places

    def _count(self, images: int, size: int) -> None:
        """Allocate the cache in one piece, once the model's and the images' sizes are known."""
        self._batches += 1
        self._images += images
        self._bytes += size
        if self._batches == _MODELS_STEPS:
            device = self._stream.device
            free, models = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
            whole_set = 1.1 * self._bytes / self._images * len(self._places)
            room = min(self._share * free, whole_set, free - models)  # The model may yet double.
            with suppress(torch.OutOfMemoryError):
                self._kept = self._kept.new_empty(max(0, int(room)))
