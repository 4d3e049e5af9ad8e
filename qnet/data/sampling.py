"""Choosing a preprocessing from a sample of the training images."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnet.data.split import Split
from qnet.errors import DataError
from qnet.images import Preprocess, decode

_SAMPLED_FILES, _SAMPLED_VALUES = 64, 2**24
_PHOTO_RESIZE, _PHOTO_CROP = 256, 224


def default_preprocess(split: Split) -> Preprocess:
    """Small images keep their size, and photos get 224 pixels. Grey stays grey."""
    images: Any = split.images
    if isinstance(images, np.ndarray):
        side, is_grey = min(images.shape[1:3]), images.shape[3] == 1
        pixels = images[:: max(1, images.size // _SAMPLED_VALUES)][..., :3]
    else:
        chosen = split.spread(_SAMPLED_FILES)
        with ThreadPoolExecutor() as threads:
            attempts = list(threads.map(partial(chosen.attempt, _shrunk), range(len(chosen))))
        if not (sample := [image for image in attempts if not isinstance(image, str)]):
            raise DataError(f"none of the sampled images can be read. For one: {attempts[0]}")
        side = int(np.median([min(image.shape[:2]) for image in sample]))
        pixels = np.concatenate([image.reshape(-1, 3) for image in sample])
        is_grey = bool((pixels == pixels[:, :1]).all())
    planes = [pixels[..., channel].ravel() for channel in range(1 if is_grey else 3)]
    preprocess = Preprocess(
        mode="L" if is_grey else "RGB",
        resize=min(side, _PHOTO_CROP),
        crop=min(side, _PHOTO_CROP),
        mean=tuple(plane.mean(dtype=np.float64).round(2) for plane in planes),
        std=tuple(plane.std(dtype=np.float64).round(2).clip(min=1) for plane in planes),
    )
    return replace(preprocess, resize=_PHOTO_RESIZE) if side > _PHOTO_CROP else preprocess


def _shrunk(image: Any) -> NDArray[np.uint8]:
    picture = decode(image, "RGB", least_side=_PHOTO_RESIZE)
    return np.asarray(picture.reduce(max(1, min(picture.size) // _PHOTO_RESIZE)))
