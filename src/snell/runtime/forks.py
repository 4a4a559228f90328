"""What a fork needs. The child has one thread, so a lock that another one held would never open."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

_T = TypeVar("_T")
_repairs = WeakKeyDictionary[Any, Callable[[Any], None]]()
_awaited = WeakSet[Any]()
_held = contextlib.ExitStack()
_registering = threading.RLock()
_forking = threading.Lock()


def in_child(owner: _T, repair: Callable[[_T], None]) -> _T:
    """Each child starts with `repair(owner)`."""
    with _registering:
        _repairs[owner] = repair
    return owner


def renewed(lock: _T) -> _T:
    """A Lock or an RLock, which is open in a child."""
    return in_child(lock, _reopen)


def awaited(lock: _T) -> _T:
    """A lock on data that a child must find whole. A fork waits for it."""
    with _registering:
        _awaited.add(lock)
    return renewed(lock)


def give_way() -> None:
    """For a thread that takes such a lock again and again, and so could keep a fork waiting."""
    if _forking.locked():
        with _forking:
            pass


def _reopen(lock: Any) -> None:
    lock._at_fork_reinit()  # as the standard library does with its own


def _before() -> None:
    _held.enter_context(_forking)
    with _registering:
        locks = list(_awaited)
    for lock in locks:
        _held.enter_context(lock)


def _after_in_parent() -> None:
    _held.pop_all().close()


def _after_in_child() -> None:
    _held.pop_all()
    for lock in (_forking, _registering):
        _reopen(lock)
    for owner, repair in list(_repairs.items()):
        repair(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
