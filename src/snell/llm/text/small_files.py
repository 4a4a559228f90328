"""Reads a file that is used whole, such as a chat template or a grammar."""

import os
from pathlib import Path

from snell import ArgumentError

LONGEST = 1 << 20  # characters


def read(path: str | os.PathLike[str], what: str) -> str:
    named = f"{what} {os.fspath(path)[:200]}"
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST + 1)
    except OSError as error:
        raise ArgumentError(f"{named} can't be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{named} isn't UTF-8 text ({error}): save it as UTF-8") from None
    if "\0" in text:
        raise ArgumentError(f"{named} isn't UTF-8 text (it has zero bytes): save it as UTF-8")
    if len(text) > LONGEST:
        raise ArgumentError(f"{named} has over {LONGEST:,} characters")
    if not text.strip():
        raise ArgumentError(f"{named} is empty")
    return text
