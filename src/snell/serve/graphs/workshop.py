"""Compiles and tunes a deployment in a process of its own, which can be timed out or killed.

What it makes goes to the cache, where the server then finds it.
"""

import asyncio
import contextlib
import os
import pickle
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from snell import ArgumentError, SnellError
from snell.driver.settings import Settings
from snell.serve.graphs.package import Deployment, Package
from snell.store.versions import PACKAGE


async def prepare(deployment: Deployment, settings: Settings, memory_limit: int) -> None:
    """It raises what loading would. To cancel it kills the process, and keeps what was measured."""
    paths = os.pathsep.join([*filter(None, sys.path), str(PACKAGE.parent)])
    with tempfile.TemporaryDirectory(prefix="snell-", ignore_cleanup_errors=True) as scratch:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "TMPDIR": scratch},
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((deployment, settings, memory_limit)))
            answer = await process.stdout.read()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            status = await process.wait()
    if not answer:
        raise ArgumentError(f"it can't be compiled here: the process ended with status {status}")
    if error := pickle.loads(answer):
        raise error


def _end_with_parent() -> None:
    """The pipe on standard input closes when the parent dies.

    It is read under another descriptor: on Windows, a library that looks at standard input as it
    loads would wait for the read to end.
    """
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    deployment, settings, memory_limit = pickle.load(sys.stdin.buffer)
    _end_with_parent()
    problem: Exception | None = None
    try:
        Package(deployment).program(replace(settings, debug=0), memory_limit)
    except SnellError as error:
        problem = error
    except Exception as error:
        problem = ArgumentError(f"it can't be compiled: {error!r}")
    sys.stdout.buffer.write(pickle.dumps(problem))
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
