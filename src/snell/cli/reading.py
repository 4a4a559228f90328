"""Text from files and from standard input, in pieces, so that a reader can stop at any size."""

import contextlib
import os
import select
import stat
import sys
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from snell import ArgumentError
from snell.llm.room import PIECE

STDIN = Path("-")
PATIENCE = 3  # seconds, for a pipe that may only have been inherited


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    file = 0 if path == STDIN else path
    try:
        with open(file, encoding="utf-8-sig", closefd=file != 0) as text:
            yield text
    except OSError as error:
        raise ArgumentError(f"{_name(path)} can't be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{_name(path)} isn't UTF-8 text ({error}): save it as UTF-8") from None


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _vetted(piece: str, path: Path) -> str:
    if "\0" in piece:
        raise ArgumentError(f"{_name(path)} isn't UTF-8 text (it has zero bytes): save it as UTF-8")
    return piece


def _pieces(path: Path) -> Iterator[str]:
    with _opened(path) as text:
        while piece := text.read(PIECE):
            yield _vetted(piece, path)


def pieces(path: Path) -> Iterator[str]:
    """The first is read at once, so that a file that is missing or isn't text is refused now."""
    rest = _pieces(path)
    return chain([next(rest, "")], rest)


def piped_lines() -> Iterator[Iterator[str]]:
    """Each line comes in pieces, which must be read before the next line."""
    rest = _pieces_of_lines()

    def line(piece: str) -> Iterator[str]:
        yield piece
        while piece and not piece.endswith("\n"):
            piece = next(rest, "")
            yield piece

    return map(line, rest)


def _pieces_of_lines() -> Iterator[str]:
    with _opened(STDIN) as text:
        while piece := text.readline(PIECE):
            yield _vetted(piece, STDIN)


def is_redirected() -> bool:
    """Whether standard input is a pipe, a socket or a file, and not a terminal or other device."""
    if sys.stdin is None:
        return False
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)


def is_ready(seconds: float) -> bool:
    """Whether standard input has something to read, or has ended, within so long."""
    if sys.platform != "win32":
        return bool(select.select([0], [], [], seconds)[0])
    import _winapi
    import msvcrt

    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):  # it has ended, or is a file
        while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
    return True


def is_in_pipeline() -> bool:
    """Whether standard input is known to be another command's output.

    If not, it may be a pipe that some caller left open, and that nothing will ever come through.
    """
    if sys.platform == "win32":
        return False
    with contextlib.suppress(OSError):
        # An interactive shell makes a process group for a pipeline, which its first command leads.
        if os.getpgrp() not in (os.getpid(), os.getpgid(os.getppid())) and os.isatty(2):
            return True
    ours = os.fstat(0)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "fd/1").readlink().name == f"pipe:[{ours.st_ino}]":
                return True
    return False
