"""A check of values is a gather, whose index is out of range just when the check fails.

So every device raises it as it does a bad index. That index, the gather's one attribute, is made
from the message, and tells the check from others in its kernel. The gather's origin is the message
and then the user's line, as a guard's message is.
"""

import zlib

LONGEST_MESSAGE = 1024  # characters
_BREAK = "\n  "


def one_line(message: str) -> str:
    """As a saved file can hold it."""
    words = " ".join(message.split())[:LONGEST_MESSAGE]
    return "".join(x if x.isprintable() else "?" for x in words)


def failing_index(message: str) -> int:
    """Far from any index that a program computes by mistake, and within 32 bits."""
    return -(1 << 30) - zlib.crc32(message.encode()) % (1 << 30)


def origin(message: str, line: str) -> str:
    return f"{message}{_BREAK}{line}"


def parted(origin: str) -> tuple[str | None, str]:
    """The message, if the origin is a check's, and the user's line."""
    message, is_check, line = origin.partition(_BREAK)
    return (message, line) if is_check else (None, origin)
