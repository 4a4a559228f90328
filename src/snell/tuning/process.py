"""An object in a process of its own, so that if it crashes or hangs, it takes nothing with it.

The process answers pickled calls from its parent on standard input, until that is closed.
"""

import contextlib
import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from snell.errors import DeviceError, ResourceError, SnellError
from snell.store.versions import PACKAGE

YOUNG_OBJECTS = 200_000  # between two collections. The compiler makes many, and few cycles


class ProcessLostError(Exception):
    pass


class OutOfTimeError(Exception):
    """The budget ran out in the middle of something."""


class Process:
    def __init__(self, make: Callable[[], object], folder: str) -> None:
        """`make` is called there. Its temporary files go in `folder`, since it may be killed."""
        paths = os.pathsep.join([*filter(None, sys.path), str(PACKAGE.parent)])
        own = {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}  # idle threads of NumPy's spin
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | own | dict.fromkeys(("TMPDIR", "TEMP"), folder),
            start_new_session=True,
        )
        self.is_killed = False
        self._send(make)

    @property
    def is_alive(self) -> bool:
        return not self.is_killed and self.popen.poll() is None

    def call(
        self, method: str, *arguments: object, patience: float, deadline: float = math.inf
    ) -> Any:
        """The process is stopped if it has no answer after `patience` seconds, or by `deadline`."""
        start = time.monotonic()
        if start >= deadline:
            raise OutOfTimeError
        watchdog = threading.Timer(min(patience, deadline - start), self.kill)
        watchdog.start()
        try:
            self._send((method, arguments))
            answer = pickle.load(self.popen.stdout)  # type: ignore[arg-type]
        except (OSError, EOFError, pickle.UnpicklingError):
            status, hung = self.popen.wait(), time.monotonic() >= start + patience
            self.stop()
            if time.monotonic() >= deadline:
                raise OutOfTimeError from None
            cause = f"gave no answer in {patience:.0f} s" if hung else f"ended with status {status}"
            raise ProcessLostError(f"its process {cause}") from None
        finally:
            watchdog.cancel()
        if isinstance(answer, SnellError):  # a GPU's context is of no use after a fault
            self.stop()
            raise ProcessLostError(str(answer))
        return answer

    def _send(self, message: object) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(pickle.dumps(message))
        self.popen.stdin.flush()

    def kill(self) -> None:
        """And any compiler that it has started."""
        children = []
        with contextlib.suppress(psutil.Error):
            if self.is_alive:
                children = psutil.Process(self.popen.pid).children(recursive=True)
        self.is_killed = True
        self.popen.kill()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()

    def stop(self) -> None:
        self.kill()
        with contextlib.suppress(OSError, ValueError):
            self.popen.communicate()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    gc.set_threshold(YOUNG_OBJECTS)
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    served = pickle.load(requests)()
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        try:
            answer = getattr(served, method)(*arguments)
        except (DeviceError, ResourceError) as error:  # the parent then ends this process
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
