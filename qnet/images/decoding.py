"""From a file, a PIL image or an array to an upright 8-bit picture."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from qnet.errors import DataError
from qnet.files import PathLike, reading
from qnet.images import samples
from qnet.images.depth import PixelRange, to_8_bits, to_top_byte


@dataclass(frozen=True)
class EncodedImage:
    """The bytes of an image file that lies inside another file."""

    name: str
    content: bytes


ImageLike = PathLike | Image.Image | NDArray[Any] | EncodedImage

MAX_PIXELS = 80_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
UNREADABLE = (  # Of a camera's raw file, Pillow would at best find the thumbnail.
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".exr", ".hdr", ".svg", ".dcm", ".dicom"),
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mrw", ".nef"),
    *(".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
ARRAY_CHANNELS = (1, 3, 4)
_ADVICE = {
    UNREADABLE: ". Convert it to JPEG or PNG",
    (".tif", ".tiff"): ". If it holds 64-bit or colour floats, save it in 16 bits or as an .npz",
}


def decode(
    image: ImageLike,
    mode: str,
    *,
    least_side: int | None = None,
    pixel_range: PixelRange | None = None,
    top_byte: bool = False,
) -> Image.Image:
    """Return an upright 8-bit picture in `mode`. What is transparent turns white.

    With `least_side`, a JPEG may be decoded at a smaller scale, which is much quicker.
    `pixel_range` and `top_byte` are those of `Preprocess`.
    """
    if top_byte and not isinstance(image, np.ndarray):
        with _opened(image) as picture:
            picture = _upright(picture, image, least_side)
            if picture.mode.startswith("I"):
                picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype("u1"))
            return flatten(picture, mode)
    pixels = read(image, least_side)
    with naming(image):
        if isinstance(pixels, np.ndarray):
            if pixels.dtype != np.uint8:
                stack = pixels[None]
                pixels = (to_top_byte(stack) if top_byte else to_8_bits(stack, pixel_range))[0]
            pixels = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return flatten(pixels, mode)


def read(image: ImageLike, least_side: int | None = None) -> Image.Image | NDArray[Any]:
    """Return the upright pixels at their full depth: an 8-bit picture, or else an HWC array."""
    if isinstance(image, np.ndarray):
        return _channels_last(image)
    if isinstance(image, Image.Image):
        is_unloaded_and_deep = ";16" in str(getattr(image, "tile", "")) and image.tell() == 0
        path = getattr(image, "filename", "")
        if is_unloaded_and_deep and path:
            return read(os.fsdecode(path))  # Loading it would lose the low bytes.
        with naming(image):
            return samples.deep_or_plain(_upright(image, image, None))
    with _opened(image) as opened:
        layout = samples.prepare(opened)
        pixels = samples.deep_or_plain(_upright(opened, image, least_side), layout)
    if layout not in samples.LOW_BYTES:
        return pixels
    with _opened(image) as opened:
        samples.prepare(opened, low_bytes=True)
        return samples.joined(pixels, _upright(opened, image, None), layout)


def is_8_bit_grey(image: ImageLike) -> bool:
    """Return whether the header alone shows that. No pixel is decoded."""
    if isinstance(image, np.ndarray):
        return image.dtype == np.uint8 and _channels_last(image).shape[2] == 1
    with _opened(image) as picture:
        return picture.mode in ("1", "L", "LA")


@contextmanager
def _opened(image: Any) -> Iterator[Image.Image]:
    """Yield the image with only its header read, and name it in any error."""
    with ExitStack() as stack:
        if isinstance(image, EncodedImage):
            source: Any = io.BytesIO(image.content)
        elif isinstance(image, str | os.PathLike):
            source = stack.enter_context(stack.enter_context(reading(image)).open("rb"))
        elif not isinstance(image, Image.Image):
            raise DataError(
                f"expected a path, PIL image or uint8 array, got {type(image).__name__}"
            )
        with naming(image):
            picture = image if isinstance(image, Image.Image) else Image.open(source)
            if picture is not image and picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if picture.format == "TIFF" and _name(image).lower().endswith(UNREADABLE):
                raise UnidentifiedImageError
            yield picture


@contextmanager
def naming(image: ImageLike) -> Iterator[None]:
    """Turn any error into a `DataError` that names the image."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{_name(image)}: {error}") from None
    except UnidentifiedImageError:
        name = _name(image)
        advice = next((text for ends, text in _ADVICE.items() if name.lower().endswith(ends)), "")
        raise DataError(f"{name} is not an image in a known format{advice}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = f"the limit of {MAX_PIXELS:,} pixels"
        raise DataError(f"{_name(image)} has more than {limit}") from None
    except Exception as error:  # Pillow's decoders raise nearly any type for a damaged file.
        raise DataError(f"{_name(image)} cannot be decoded: {error}") from error


def _name(image: ImageLike) -> str:
    if isinstance(image, np.ndarray | Image.Image):
        return os.fsdecode(getattr(image, "filename", "")) or "an image"
    return image.name if isinstance(image, EncodedImage) else str(image)


def _upright(picture: Image.Image, source: ImageLike, least_side: int | None) -> Image.Image:
    if picture is source:  # The caller's own image stays as it is.
        return ImageOps.exif_transpose(picture)
    if least_side is not None:
        picture.draft(None, (least_side, least_side))
    picture.load()
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def flatten(picture: Image.Image, mode: str) -> Image.Image:
    """Return the picture in `mode`, on a white background."""
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[2] not in ARRAY_CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    is_image = pixels.ndim == 3 and pixels.shape[2] in ARRAY_CHANNELS and pixels.size > 0
    if not is_image or array.dtype.kind not in "iuf":
        raise DataError(
            "an image array must hold numbers and be height × width, with or without 1, 3 or 4 "
            f"channels; got {array.dtype} {array.shape}"
        )
    return pixels
