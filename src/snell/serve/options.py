"""All that a server is told, and its keys. The command's flags have the same names."""

import contextlib
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import platformdirs

from snell import ArgumentError
from snell.store.cache import replacing

MIB = 1 << 20
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")
_USUAL_PORT = re.compile(r"(http://.*):80|(https://.*):443")


@dataclass(frozen=True)
class Options:
    models: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of each model, if not what it was started with
    api_key: tuple[str, ...] = field(default=(), repr=False)  # one for each client
    upload_key: str | None = field(default=None, repr=False)  # with none, nothing is taken
    allow_origin: tuple[str, ...] = ()  # the sites whose pages may call it
    store: str | None = None

    max_body: int = 16  # MiB, as the next three are
    max_upload: int = 4096
    max_graph_memory: int = 4096
    max_stored: int = 256
    max_queue: int = 256
    max_batch: int | None = None
    cache_tokens: int | None = None
    compile_timeout: float = 600  # seconds, as the rest of these are
    request_timeout: float = 600  # for these two, 0 sets no limit
    call_timeout: float = 60
    idle_budget: float = 120
    idle_unload: float = 600
    drain: float = 30
    max_seconds: float = 7200  # of a sound

    entry: str | None = None  # these three are for the graphs among the models
    batch_dim: str | None = None
    pooling: str | None = None
    dims: Mapping[str, tuple[int, int]] = field(default_factory=dict, hash=False)  # of .onnx files

    quant: str = "auto"
    context: int | None = None
    kv_dtype: str | None = None
    chat_template: str | None = None  # a file, or the Jinja itself
    lora: str | None = None
    draft: str = "auto"
    ignore_settings: tuple[str, ...] = ()
    device: str | None = None
    threads: int | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        if self.names and len(self.names) != len(self.models):
            raise ArgumentError(
                f"give --name once for each of the {len(self.models)} models, or not at all"
            )
        for name in (x for x in self.ids if self.ids.count(x) > 1):
            raise ArgumentError(f"two models have the name {name!r}: tell them apart with --name")
        if self.lora is not None and len(self.models) != 1:
            raise ArgumentError("--lora adapts one model: give each of several as its PEFT folder")
        if "" in self.ids:
            raise ArgumentError("a model's name can't be empty")
        for key in (*self.api_key, self.upload_key):
            require_key(key)
        if self.upload_key in self.api_key:
            raise ArgumentError("the upload key must differ from every API key")
        if "*" in self.origins and not self.api_key:
            raise ArgumentError("--allow-origin '*' lets any site call the server: give --api-key")

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(map(_origin, self.allow_origin))

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self.names or self.models)

    @property
    def store_folder(self) -> Path:
        return Path(self.store or platformdirs.user_data_path("snell") / "store").absolute()

    def listening_on(self, host: str) -> "Options":
        """On loopback, uploads take this user's own key unless one is given."""
        if is_loopback(host):
            return replace(self, upload_key=self.upload_key or own_key(make=True))
        if not self.api_key:
            raise ArgumentError(
                f"other machines can reach {host!r}, so it needs a key: "
                "set SNELL_API_KEY, or give --api-key"
            )
        return self


@dataclass(frozen=True)
class Scaling:
    """On Ray."""

    min_replicas: int = 0
    max_replicas: int = 8
    scale_down_after: float = 300  # seconds

    def __post_init__(self) -> None:
        if not 0 <= self.min_replicas <= self.max_replicas or not self.max_replicas:
            raise ArgumentError("--max-replicas must be at least 1, and at least --min-replicas")


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ArgumentError(
            f"--allow-origin takes a scheme, a host and any port, as in https://example.com, "
            f"and not {given!r}"
        )
    usual = _USUAL_PORT.fullmatch(origin)
    return usual[1] or usual[2] if usual else origin


def require_key(key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise ArgumentError("a key is ASCII letters, digits and punctuation, with no spaces")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_key(make: bool = False) -> str | None:
    """The key in a file that only this user can read, if there is one."""
    path = platformdirs.user_config_path("snell") / "upload-key"
    with contextlib.suppress(OSError):  # another server made it first, or the folder is read-only
        if make and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.touch(0o600)
                partial.write_text(secrets.token_urlsafe(32))
                os.link(partial, path)
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except OSError:
        return None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} isn't UTF-8: save it as that, or delete it") from None
