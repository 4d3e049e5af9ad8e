"""Random resized crops: choosing the boxes, and resizing them on the CPU or on a GPU."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from qnet.data.transfer import to_device
from qnet.files import shipped
from qnet.gpu import Kernel
from qnet.images import ImageLike, Preprocess

Pixels = NDArray[np.uint8]  # height × width × channels
Integers = NDArray[np.int64]
Draws = NDArray[np.float64]  # from 0 to 1: for each crop its area, ratio, top and left

FAST_FILTERS = "bilinear", "bicubic"  # torch and the kernel have these. Pillow does the others.
_WIDEST_RATIO = 4 / 3
_MOST_EXCESS = 11  # Reducing leaves up to 4 times the pixels that a square needs, and more if wide.
_THREADS = 256


@dataclass(frozen=True)
class RandomCrops:
    """Parts of an image, from `least_area` of it to all, in 3/4 to 4/3 of the input's ratio."""

    preprocess: Preprocess
    least_area: float

    @property
    def least_side(self) -> int:
        """An image whose shorter side is this long has no crop that must be enlarged."""
        longest = max(self.preprocess.shape[1:])
        return math.ceil(max(self._least_pixels**0.5, _WIDEST_RATIO * longest))

    def is_modest(self, picture: Image.Image) -> bool:
        """Whether a picture's size is in proportion to the input's. Very long ones are not."""
        return picture.width * picture.height <= _MOST_EXCESS * self._least_pixels

    @property
    def _least_pixels(self) -> float:
        return math.prod(self.preprocess.shape[1:]) * _WIDEST_RATIO / self.least_area

    def decode(self, image: ImageLike) -> Image.Image:
        """The whole picture. One that is large is reduced, but never to less than `least_side`."""
        picture = self.preprocess.decode(image, least_side=self.least_side)
        factor = min(picture.size) // self.least_side
        return picture.reduce(factor) if factor > 1 else picture

    def boxes(self, sizes: Integers, draws: Draws) -> Integers:
        """The top, left, height and width of a crop, for each height and width of an image."""
        _, height, width = self.preprocess.shape
        area = (self.least_area + (1 - self.least_area) * draws[..., :1]) * sizes.prod(-1)[
            ..., None
        ]
        ratio = width / height * _WIDEST_RATIO ** (2 * draws[..., 1:2] - 1)
        sides = np.sqrt(area * ratio ** np.array([-1, 1]))
        sides /= np.maximum(1, (sides / sizes).max(-1, keepdims=True))
        sides = np.maximum(1, sides.round())
        return np.concatenate([draws[..., 2:] * (sizes - sides + 1), sides], -1).astype(np.int64)

    def of(self, picture: Image.Image, draws: Draws) -> Pixels:
        """A crop of a decoded picture."""
        top, left, height, width = self.boxes(np.array(picture.size[::-1]), draws).tolist()
        return self.resize(pixels_of(picture.crop((left, top, left + width, top + height))))

    def resize(self, part: Pixels) -> Pixels:
        """A part of an image at the input's size, antialiased."""
        channels, height, width = self.preprocess.shape
        if self.preprocess.filter not in FAST_FILTERS:
            picture = Image.fromarray(part if channels > 1 else part[..., 0])
            return self.preprocess.part_of(picture, (0, 0, *picture.size))
        planes = torch.from_numpy(part.copy())[None].permute(0, 3, 1, 2)
        resized = F.interpolate(
            planes, (height, width), mode=self.preprocess.filter, antialias=True
        )
        return resized[0].permute(1, 2, 0).numpy()

    def resize_on_gpu(self, batch: Tensor, pixels: Tensor, images: Integers, draws: Draws) -> None:
        """Fill some of an NHWC batch as `resize` would, from planar images within flat `pixels`.

        A row of `images` has a position in the batch, an offset in `pixels`, a height and a width.
        """
        if len(images):
            _, height, width, channels = batch.shape
            crops = np.hstack([images, self.boxes(images[:, 2:], draws[images[:, 0]])])
            arguments = batch, height, width, pixels, to_device(crops, batch.device)
            blocks = len(crops), math.ceil(height * width / _THREADS)
            crop_kernel(channels, self.preprocess.filter)(
                *arguments, blocks=blocks, threads=_THREADS
            )


def pixels_of(picture: Image.Image) -> Pixels:
    return np.atleast_3d(np.asarray(picture))


@cache
def crop_kernel(channels: int, filter: str) -> Kernel:
    return Kernel(
        (shipped("cuda") / "crops.cu").read_text(encoding="utf-8"),
        "resized_crops",
        {
            "batch": torch.uint8,
            "height": np.int32,
            "width": np.int32,
            "pixels": torch.uint8,
            "crops": torch.int64,
        },
        constants={"CHANNELS": channels, "CUBIC": int(filter == "bicubic")},
    )
