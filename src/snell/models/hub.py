"""The Hugging Face Hub. A model that is in its cache costs no request."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as client  # its parts load on first use, so a folder doesn't pay for them
from huggingface_hub import constants

from snell import ModelError
from snell.driver import settings
from snell.ir.digest import digest
from snell.store.cache import Cache

_FIRST = ["config.json"]


class UnreachableError(ModelError):
    """A file isn't cached, and the Hub can't be asked for it."""


def parts(name: str) -> tuple[str, str]:
    """`owner/name@revision:TAG` as `owner/name@revision` and its tag, which may also come first."""
    model, _, tag = name.partition(":")
    tag, at, revision = tag.partition("@")
    return model + at + revision, tag


def _located(model: str) -> tuple[str, str]:
    """The repository, and its branch, tag or commit."""
    repository, at, revision = model.partition("@")
    steps = revision.replace("\\", "/").split("/")
    if at and any(x in ("", ".", "..") or "\0" in x for x in steps):
        raise ModelError(f"{model!r} needs a branch, a tag or a commit after its @")
    return repository, revision or constants.DEFAULT_REVISION


def snapshot(model: str) -> tuple[Path, frozenset[str] | None]:
    """The model's folder in the cache, named for its commit, and the files that belong in it.

    The library takes a third of a second to load, so its answer is kept while the revision
    stands for that commit.
    """
    _, revision = _located(model)
    cache = Cache(settings.resolve().cache)
    name = f"listings/{digest(repr((constants.HF_HUB_CACHE, model)))}"
    if known := cache.get(name):
        folder = Path(known["folder"])
        with contextlib.suppress(OSError):
            reference = folder.parents[1] / "refs" / revision
            is_current = revision == folder.name or reference.read_bytes() == folder.name.encode()
            if is_current and folder.is_dir():
                return folder, frozenset(known["files"])
    folder, files = _snapshot(model)
    if files is not None:
        cache.put(name, {"folder": str(folder), "files": sorted(files)})
    return folder, files


def _snapshot(model: str) -> tuple[Path, frozenset[str] | None]:
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, revision = _located(model)

    def listed(local: bool) -> tuple[Path, frozenset[str] | None]:
        needed = [] if local else _FIRST  # a cached GGUF file needs no config beside it
        folder = Path(
            client.snapshot_download(
                repository, revision=revision, allow_patterns=needed, local_files_only=local
            )
        )
        try:
            tree = client.get_cached_repo_tree(repository, revision=folder.name)
            return folder, frozenset(file.path for file in tree)
        except errors.CachedRepoTreeNotFoundError:
            if local:
                raise
            return folder, None  # offline, and cached by a library that keeps no listing

    with _explained(model, "config.json"):
        with contextlib.suppress(
            errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError
        ):
            return listed(local=True)
        with disable_progress_bars():
            return listed(local=False)


def download(model: str, name: str, commit: str) -> Path:
    with _explained(model, name):
        return Path(client.hf_hub_download(_located(model)[0], name, revision=commit))


@contextlib.contextmanager
def _explained(model: str, name: str) -> Iterator[None]:
    """The library words a refusal and a dead network alike. Only the cause tells them apart."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # its HTTP client's errors have no base of the Hub's
        wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if wrapped else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        uncached = f"there is no cached copy of {model} ({name})"
        if isinstance(cause, errors.HFValidationError):
            message = f"{model!r} is neither a folder nor a Hub id such as owner/name"
        elif isinstance(cause, errors.GatedRepoError):
            message = f"{model} is gated: accept its terms on the Hub, then run `hf auth login`"
        elif isinstance(cause, errors.RevisionNotFoundError):
            repository, revision = _located(model)
            message = f"{repository} has no branch, tag or commit {revision}"
        elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 404):
            message = f"{model} was not found, here or on the Hub; if private, run `hf auth login`"
        elif status == 403:
            message = f"the Hub refused {model} (HTTP 403): it is unknown, or needs permission"
        elif status is not None:
            message = f"the Hub answered HTTP {status} for {name} of {model}; try again later"
        elif constants.HF_HUB_OFFLINE:
            raise UnreachableError(f"{uncached}, and HF_HUB_OFFLINE forbids the network") from None
        elif isinstance(cause, OSError) and cause.errno and not wrapped:
            message = f"{name} of {model} couldn't be saved in the Hub's cache: {cause}"
        else:
            message = f"{uncached}, and the network can't reach the Hub: {cause}"
            raise UnreachableError(message) from None
        raise ModelError(message) from None
