"""The server as one process."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from snell import ArgumentError

KEEP_ALIVE = 75  # seconds: longer than a load balancer keeps a connection, so that it closes first
LAST_CALL = 2  # seconds that the end waits for a call that can't be cancelled, as a GPU's can't


def bound(host: str, port: int) -> socket.socket:
    """Taken before the models load, so that a port in use is said at once. It listens later."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if host == "localhost":  # which may stand for either, and clients try both
            family, address = socket.AF_INET, ("127.0.0.1", port)
        claimed = socket.socket(family)
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share the port
            claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"can't listen on {host} port {port}: {error}") from None
    return claimed


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: FastAPI, claimed: socket.socket, drain: float, ready: Callable[[], None]) -> None:
    """On SIGTERM or Ctrl-C it stops listening, and gives what is under way `drain` seconds."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=drain,  # type: ignore[arg-type]
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, and that is a good end.
    signal.signal(signal.SIGTERM, server.handle_exit)
    claimed.listen(config.backlog)
    ready()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([claimed])
    leave = threading.Timer(LAST_CALL, os._exit, [0])
    leave.daemon = True
    leave.start()
