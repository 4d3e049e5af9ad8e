"""The only image decoder and evaluation preprocessor, shared by checkpoints and packed models."""

from qnet.images.decoding import SUFFIXES, UNREADABLE, EncodedImage, ImageLike, decode
from qnet.images.preprocess import Preprocess

__all__ = ["SUFFIXES", "UNREADABLE", "EncodedImage", "ImageLike", "Preprocess", "decode"]
