"""A user's text file, from bytes to text."""

import contextlib

import chardet

from trainer.errors import InputError

_ASCII_LOOKALIKES = ("utf-7", "hz")  # a file name can hold their escapes


def encoding_of(data: bytes, name: str) -> str:
    """The codec that reads all of `data`, if that is Unicode or Western text.

    Among the legacy encodings of other scripts, a few short labels are too little to choose by.
    """
    found = chardet.detect(
        data, max_bytes=len(data) + 1, exclude_encodings=_ASCII_LOOKALIKES, compat_names=False
    )
    with contextlib.suppress(UnicodeError):
        if encoding := found["encoding"]:
            text = data.decode(encoding)
            if encoding.startswith("utf") or text == data.decode("cp1252"):
                return encoding
    raise InputError(f"{name} is not text in Unicode or Windows-1252. Save it as UTF-8.")
