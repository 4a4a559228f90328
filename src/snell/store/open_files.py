"""Reads a file while others replace or remove it, which Windows allows only if both sides ask."""

import ctypes
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 7, 3
    _PATIENCE = 2  # seconds, for a passing reader such as a virus scanner
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE

    def open_shared(path: Path) -> BinaryIO:
        access = wintypes.DWORD(_GENERIC_READ), _SHARE_READ_WRITE_DELETE
        handle = _kernel.CreateFileW(str(path), *access, None, _OPEN_EXISTING, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return os.fdopen(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")

    def replace(new: Path, path: Path) -> None:
        """A rename is atomic, but only ReplaceFile takes the place of a file that is open."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                new.replace(path)
                return
            except PermissionError as error:
                if time.monotonic() > deadline:
                    cause = "it is read-only, or another program has it open"
                    raise PermissionError(error.errno, cause, str(path)) from None
            if _kernel.ReplaceFileW(str(path), str(new), None, 0, None, None):
                return
            time.sleep(0.02)

else:

    def open_shared(path: Path) -> BinaryIO:
        return path.open("rb")

    def replace(new: Path, path: Path) -> None:
        new.replace(path)
