"""The uploading side of `snell deploy`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

from snell import ArgumentError
from snell.serve.options import MIB, is_loopback, own_key, require_key

PATIENCE = httpx2.Timeout(60, connect=10, read=None)  # compiling has the server's own limit


def upload(
    url: str,
    name: str,
    key: str | None,
    program: Path,
    tokenizer: Path | None,
    declared: Mapping[str, str | None],
) -> Any:
    """Gives the model's metadata."""
    files = [path for path in (tokenizer, program) if path]
    for path in files:
        if not path.is_file():
            raise ArgumentError(f"there is no file {path}")
        if not path.stat().st_size:
            raise ArgumentError(f"{path} is empty")
    sizes = [path.stat().st_size for path in files]
    query = {option: x for option, x in declared.items() if x is not None}
    query["tokenizer_bytes"] = str(sum(sizes[:-1]))
    headers = {"Content-Length": str(sum(sizes)), "Content-Type": "application/octet-stream"}
    _send("PUT", url, name, key, {}, params={"would_send": sum(sizes)})
    return _send("PUT", url, name, key, headers, params=query, content=_parts(files))


def remove(url: str, name: str, key: str | None) -> Any:
    return _send("DELETE", url, name, key, {})


def _parts(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(MIB), b"")


def _send(
    method: str, url: str, name: str, key: str | None, headers: dict[str, str], **request: Any
) -> Any:
    try:
        # Dots too, so that no client or proxy takes a name for a step up the path.
        escaped = quote(name, safe="", errors="replace").replace(".", "%2E")
        target = httpx2.URL(f"{url.rstrip('/')}/v2/repository/models/{escaped}")
        if target.scheme not in ("http", "https"):
            raise ArgumentError(f"the URL must start with http:// or https://, and is {url}")
        is_here = is_loopback(target.host)
        require_key(key := key or (own_key() if is_here else None))
        headers = headers | ({"Authorization": f"Bearer {key}"} if key else {})
        answer = httpx2.request(
            method, target, headers=headers, timeout=PATIENCE, trust_env=not is_here, **request
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ArgumentError(f"{url} gave no answer: {error}") from None
    try:
        body = dict(answer.json())
    except (TypeError, ValueError):
        raise ArgumentError(f"{url} isn't snell's: it answered {answer.status_code}") from None
    if isinstance(body.get("error"), dict):
        raise ArgumentError(f"{url} takes no uploads: give the server's URL, with no /v1")
    if not answer.is_success:
        advice = "; give --upload-key, or set SNELL_UPLOAD_KEY" * (answer.status_code == 401)
        raise ArgumentError(
            f"the server refused ({answer.status_code}): {body.get('error')}{advice}"
        )
    return body
