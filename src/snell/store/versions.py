"""The version of snell's own code, which is part of the name of whatever it caches."""

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# The back ends and every layer under them: all that makes, packs, runs or times compiled code.
COMPILER = "ir", "compiler", "schedulers", "runtime", "store", "tuning", "backends"


def compiler_version() -> str:
    return code_version(*COMPILER)


@functools.cache
def code_version(*folders: str) -> str:
    """Changes whenever a file in these folders of the package does. Each folder must exist."""
    hashed = hashlib.sha256()
    for folder in folders:
        for path in _files(os.fspath(PACKAGE / folder)):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                hashed.update(file.read())
    return hashed.hexdigest()[:16]


def _files(folder: str) -> Iterator[str]:
    """Every start of a program does this, so it avoids `Path`, which is several times slower."""
    with os.scandir(folder) as entries:
        ordered = sorted(entries, key=lambda entry: entry.name)
    for entry in ordered:
        if entry.name == "__pycache__" or entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _files(entry.path)
        else:
            yield entry.path
