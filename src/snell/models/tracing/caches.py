"""One of transformers' caches, as a trace sees it: room for every position, and a token's place."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import cache_utils

from snell import ModelError
from snell.models.tracing.positions import Positions


@torch.library.custom_op("snell::history", mutates_args=())
def history(new: torch.Tensor, places: torch.Tensor, window: int) -> torch.Tensor:
    """Of each place, where `new` has the shape (heads, 1, features). A window of 0 is none."""
    raise NotImplementedError("it is only traced")


@history.register_fake
def _(new: torch.Tensor, places: torch.Tensor, window: int) -> torch.Tensor:
    return new.new_empty(new.shape[0], places.shape[0], new.shape[2])


class _Paged:
    """It stands before a layer's own class. Like a static layer, it leaves the rest to a mask."""

    is_compileable = True
    positions: Positions
    places: torch.Tensor
    compression_tails: dict[str, torch.Tensor]
    written = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self.written:
            raise ModelError("it writes to one layer's cache twice for a token")
        self.written = 1
        window = getattr(self, "sliding_window", 0)
        self.keys, self.values = (self._history(x, window) for x in (keys, values))
        return self.keys, self.values

    def update_compressed_states(
        self,
        states: torch.Tensor,
        counts: torch.Tensor,
        _: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each token of a group writes the group's state, and what its last one wrote counts."""
        if tail is not None:
            self.compression_tails[name] = tail
        written = self._history(states, 0)
        if group_size == 1:
            return written
        room = (counts.shape[1] + group_size - 2) // group_size
        ends = torch.arange(room) * group_size + (group_size - 1)
        return written.index_select(-2, ends.clamp(max=written.shape[-2] - 1))

    def _history(self, new: torch.Tensor, window: int) -> torch.Tensor:
        if new.shape[-2] != 1:
            raise ModelError(f"it caches {new.shape[-2]} positions for a token")
        whole: torch.Tensor = history(new.flatten(0, -3), self.places, window)
        return whole.unflatten(0, new.shape[:-2])  # type: ignore[no-untyped-call,no-any-return]

    def get_seq_length(self) -> torch.Tensor:
        return self.positions.length(self.written)

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.places.shape[0], 0

    def get_max_length(self) -> int:
        return self.places.shape[0]


_HISTORIES = "keys", "values", "compressed_states", "_sliding_window_tensor"


def states(cache: Any) -> dict[str, torch.Tensor]:
    """The floats that a cache holds besides keys and values, by the paths that lead to them."""
    return {path: x for path, x, _ in _tensors(cache, "") if x.is_floating_point()}


def like(used: Any, positions: Positions, places: torch.Tensor, given: Any) -> Any:
    """A cache like one that has been `used`, for the token at a position, with the given states."""
    cache = _copied(used)
    for path, tensor, put in list(_tensors(cache, "")):
        if tensor.is_floating_point():
            put(given[path].clone())
        elif tensor.numel() == 1:  # a count of the tokens
            put(positions.position.to(tensor.dtype, copy=True).reshape(tensor.shape))
        else:
            raise ModelError(f"its cache holds integers, in {path}")
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for n, layer in enumerate(layers):
        if isinstance(layer, cache_utils.CacheLayerMixin):
            layers[n] = object.__new__(_paged(type(layer)))
            vars(layers[n]).update(vars(layer), positions=positions, places=places)
    return cache


@functools.cache
def _paged(kind: type) -> type:
    """With no `_layer_type`, transformers doesn't register it as the class of such layers."""
    return type(kind.__name__, (_Paged, kind), {"_layer_type": None})


def _parts(holder: Any) -> Any:
    """The list or dict that has what an object of a cache holds, or None."""
    if isinstance(holder, list | dict):
        return holder
    is_cache = "Cache" in type(holder).__name__ or type(holder).__module__ == cache_utils.__name__
    is_layer = isinstance(holder, cache_utils.CacheLayerMixin)
    is_linear = isinstance(holder, cache_utils.LinearAttentionCacheLayerMixin)
    return vars(holder) if is_cache or is_layer or is_linear else None


def _keys(holder: Any, parts: Any) -> list[Any]:
    keys = range(len(parts)) if isinstance(parts, list) else parts
    skipped = (*_HISTORIES, "positions", "places")
    is_layer = isinstance(holder, cache_utils.CacheLayerMixin)
    return [key for key in keys if not (is_layer and key in skipped)]


def _copied(holder: Any) -> Any:
    """With the same tensors. Tuples become lists."""
    holder = list(holder) if isinstance(holder, tuple) else holder
    if _parts(holder) is None:
        return holder
    parts = _parts(twin := copy.copy(holder))
    for key in _keys(twin, parts):
        parts[key] = _copied(parts[key])
    return twin


def _tensors(holder: Any, path: str) -> Iterator[tuple[str, torch.Tensor, Callable[[Any], None]]]:
    """Each with its path, and a way to put another in its place."""
    parts = _parts(list(holder) if isinstance(holder, tuple) else holder)
    for key in () if parts is None else _keys(holder, parts):
        if isinstance(found := parts[key], torch.Tensor):
            yield f"{path}{key}", found, lambda x, key=key: parts.__setitem__(key, x)  # type: ignore[misc]
        else:
            yield from _tensors(found, f"{path}{key}.")
