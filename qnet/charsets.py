"""Reading a text file that a person saved: a config, a table or a list of names."""

import logging
import re

from qnet.errors import FileError
from qnet.files import PathLike, read_bytes

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # `read_text` raises instead.


def read_text(path: PathLike) -> str:
    """A file in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Lines end in `\\n`."""
    from bs4 import UnicodeDammit  # Here, so that a packed model runs without it.

    decoded = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    is_guess = not str(decoded.original_encoding).startswith(("utf-", "windows-1252"))
    if text and (is_guess or decoded.contains_replacement_characters or "\0" in text):
        raise FileError(f"{path} is not plain text in UTF-8 or Windows-1252. Save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)
