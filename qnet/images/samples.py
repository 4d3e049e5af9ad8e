"""Getting a file's true sample values out of Pillow, which keeps 8 bits of a colour channel.

Pillow names the layout of a file's samples by a "raw mode" such as `RGB;16B`. Given the other byte
order, it keeps the low byte of each sample, so decoding twice gives all 16 bits.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from qnet.errors import DataError

_OTHER_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_GREY_WITH_ALPHA = "LA;16B"
LOW_BYTES = {_GREY_WITH_ALPHA: "RGBA"} | {
    f"{bands};{order}": f"{bands};{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
}
# libtiff returns samples in the machine's order, and Pillow would swap these again.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_SIGNED_BYTES = "I;8S"
_MISREAD_TYPES = {_SIGNED_BYTES: np.int8, "I;32N": np.uint32}  # Pillow has no modes for these.


def prepare(picture: Any, low_bytes: bool = False) -> str | None:
    """Tell a picture that is not loaded yet how to read its samples, and return their layout."""
    if picture.format not in ("PNG", "PPM", "TIFF") or not picture.tile:
        return None
    codec, _, _, arguments = picture.tile[0]
    layout, *rest = [arguments] if isinstance(arguments, str) else arguments
    if picture.format == "TIFF":
        tags = picture.tag_v2
        is_planar = tags.get(Tag.PlanarConfiguration) == 2 and len(picture.getbands()) > 1
        if is_planar and max(tags.get(Tag.BitsPerSample, (1,))) > 8:
            raise DataError("its 16-bit channels lie in separate planes. Save them interleaved")
        if layout == "L" and tags.get(Tag.SampleFormat) == (2,):
            return _SIGNED_BYTES
    wanted = _NATIVE.get(layout, layout) if codec == "libtiff" else layout
    if (codec, layout, rest) == ("ppm", "RGB", [65535]):
        codec, wanted, rest = "raw", "RGB;16B", []
    if low_bytes or wanted != layout:
        raw_mode = LOW_BYTES[wanted] if low_bytes else wanted
        arguments = (raw_mode, *rest) if rest else raw_mode
        picture.tile = [_changed(tile, codec, arguments) for tile in picture.tile]
    return str(wanted)


def deep_or_plain(picture: Image.Image, layout: str | None = None) -> Image.Image | NDArray[Any]:
    """Return a deep grey picture's values as an HWC array, and any other picture as it is."""
    if layout in _MISREAD_TYPES:
        return np.asarray(picture).view(_MISREAD_TYPES[layout])[..., None]
    return np.asarray(picture)[..., None] if picture.mode.startswith(("I", "F")) else picture


def joined(high: Any, low: Image.Image, layout: str) -> NDArray[np.uint16]:
    """Return the 16-bit samples of a file that was decoded once for each of their bytes."""
    bands = [1, 1, 1, 3] if layout == _GREY_WITH_ALPHA else slice(None)
    return np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)[..., bands]


def _changed(tile: Any, codec: str, arguments: Any) -> Any:
    fields = codec, *tile[1:3], arguments
    return tile._make(fields) if hasattr(tile, "_make") else fields  # It is plain before Pillow 11.
