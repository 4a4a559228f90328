"""Ends a long call early: on Ctrl-C, on any signal whose handler raises, or at another's request.

Python runs a signal's handler only between its own instructions. So a long native call goes to a
thread of its own, and the caller waits in Python.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

POLL_SECONDS = 0.02
_T = TypeVar("_T")
_unwanted = ContextVar[Callable[[], bool] | None]("unwanted", default=None)
_keeps_state = ContextVar("keeps state", default=True)
keeps_state = _keeps_state.get


class CancelledError(Exception):
    """Only code inside `when` ever sees it."""


def when(is_unwanted: Callable[[], bool]) -> AbstractContextManager[None]:
    """Within this, a long call on this thread asks now and then, and raises CancelledError."""
    return _setting(_unwanted, is_unwanted)


def without_rollback() -> AbstractContextManager[None]:
    """Within this, a cancelled call may leave its state half written. That spares a copy of it."""
    return _setting(_keeps_state, False)


@contextlib.contextmanager
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def check() -> None:
    is_unwanted = _unwanted.get()
    if is_unwanted and is_unwanted():
        raise CancelledError


def attend(call: Callable[[], _T], stop: Callable[[], None]) -> _T:
    """Runs `call`, which `stop` makes return soon. Whatever is raised, it has ended by then."""
    future = Future[_T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    try:
        try:
            threading.Thread(target=run, name="snell-call", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down, and starts no more threads
            return call()
        while not wait([future], POLL_SECONDS).done:
            check()
        return future.result()
    finally:
        while not (future.done() or future.cancel()):  # it still writes to the caller's memory
            with contextlib.suppress(BaseException):  # a second Ctrl-C
                stop()
                wait([future], POLL_SECONDS)
