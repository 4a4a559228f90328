"""A model before it is compiled: all that can be known, or refused, without reading its weights."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import snell
from snell import ArgumentError, ModelError, Program, ResourceError
from snell.backends import registry
from snell.driver import building, settings
from snell.errors import memory_size
from snell.ir.graph import Function
from snell.llm import graphs
from snell.llm.decoding.defaults import Defaults
from snell.llm.graphs import BATCH, CHUNK, FEW, FURTHER, SEE, Capacity, Extras
from snell.llm.pictures.eyes import Eyes
from snell.llm.tokenizer import Tokenizer
from snell.models import adapters
from snell.models.decoder import Decoder
from snell.models.files import Files
from snell.models.step import KV_DTYPES
from snell.models.stored import Checkpoint
from snell.models.towers import TOWERS
from snell.models.weights import FLOATS, Weights
from snell.nn.formats import FORMATS
from snell.store.weight_cache import Origin

LONGEST_CONTEXT = 1 << 20  # a plan with several passes keeps rows of scores for each thread
SHARED_TOKENS = 16_384  # in a cache that several texts share, unless one may be longer
FEWEST_WINDOWS = 2  # that the sliding layers have room for, so that two answers can take turns
SPARE_SLOTS = 2, 8, 32  # few sizes, so that tuned kernels still fit with less free memory
_BITS = {x: y.bits for x, y in FLOATS.items()} | {x: y.bits for x, y in FORMATS.items()}


class Source(ABC):
    name: str
    device: str | None
    quant: str
    kv_dtype: str
    capacity: Capacity
    vocabulary: int
    short: int | None  # the length past which keys turn at other frequencies,
    rereads: bool  # which are then fixed, and else depend on the length
    draft_rows = FEW  # the tokens that one step can try
    extras = Extras()  # that its graphs have

    @property
    def context(self) -> int:
        return self.capacity.context

    @property
    def entries(self) -> list[str]:
        """Those that the engine calls."""
        wanted = {
            BATCH: self.capacity.rows > 1,
            SEE: self.extras.tower,
            FURTHER: self.extras.further,
        }
        return [*self.capacity.text_entries, *(x for x in wanted if wanted[x])]

    def variant(self, length: int) -> int:
        """It is the same for two texts whose keys turn alike."""
        return 0 if length <= (self.short or length) else 1 if self.rereads else length

    def shared(self, cache_tokens: int | None = None, batch: int | None = None) -> Self:
        """The same model, with room for several texts at once."""
        if cache_tokens is not None and cache_tokens < self.context:
            raise ArgumentError(
                f"a cache of {cache_tokens} tokens can't hold a context of {self.context}"
            )
        if batch is not None and not 1 <= batch <= CHUNK:
            raise ArgumentError(f"a batch has from 1 to {CHUNK} texts, not {batch}")
        twin = copy(self)
        twin.capacity = self.widened(cache_tokens, batch)
        return twin

    def with_drafts(self) -> Self:
        """The same model, with room to try several tokens of a text at once, if it can have any."""
        twin = copy(self)
        twin.capacity = replace(self.capacity, rows=max(self.capacity.rows, self.draft_rows))
        return twin

    def with_own_head(self) -> Self:
        """The same model, with its head for further tokens if it has one."""
        return self

    def with_pictures(self, budget: float | None, threads: int | None) -> Self:
        """The same model, with graphs that take pictures if it can see."""
        return self

    def adapt(self, adapter: Files) -> None:
        """From now on it has this LoRA adapter."""
        raise ArgumentError(f"{self.name} can't take an adapter: give --lora to `snell export`")

    @property
    def eyes(self) -> Eyes:
        raise ArgumentError(
            f"{self.name} takes no images: snell shows them to checkpoints of {', '.join(TOWERS)}"
        )

    @abstractmethod
    def widened(self, cache_tokens: int | None, batch: int | None) -> Capacity: ...

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer()

    @cached_property
    def defaults(self) -> Defaults:
        return self.read_defaults()

    @abstractmethod
    def read_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def read_defaults(self) -> Defaults: ...

    @abstractmethod
    def program(
        self, entries: Sequence[str], budget: float | None, threads: int | None
    ) -> Program: ...

    def vetted(self, tokens: list[int]) -> list[int]:
        if (last := max(tokens, default=0)) >= self.vocabulary:
            raise ModelError(
                f"the tokenizer gives id {last}, but the model has {self.vocabulary} tokens"
            )
        return tokens


class Built(Source):
    """One whose graphs come from a family or a trace. `stored` is the bytes of its weights."""

    adapter: Files | None = None

    def __init__(
        self,
        name: str,
        model: Decoder,
        stored: int,
        quant: str,
        context: int | None,
        kv_dtype: str,
        device: str | None,
    ) -> None:
        self.name, self.model, self.quant, self.kv_dtype = name, model, quant, kv_dtype
        self.device, self.vocabulary = device, model.vocabulary
        self.short, self.rereads = model.short, model.rereads
        weights = int(model.parameters * _BITS[quant] / 8) if quant in _BITS else stored
        least = int(model.parameters * _BITS["q4_0"] / 8)
        advice = f"; with --quant q4_0 they take {memory_size(least)}" * (least < weights * 0.9)
        free = registry.require_memory(
            settings.resolve(device), weights, f"the weights of {name}", advice
        )
        self._weights, self._cache_room = weights, (free - weights) * 3 // 4
        self._caches, self._state_bytes = model.caches, model.state_bytes
        context = self._context(context)
        self.capacity = self._affordable(self._sized(context, context, 1), "context")

    def _context(self, asked: int | None) -> int:
        trained = min(self.model.positions, LONGEST_CONTEXT)
        if asked is None:
            return min(trained, self._most_tokens(1))
        if not isinstance(asked, int) or not 1 <= asked <= trained:
            raise ArgumentError(
                f"the context must be from 1 to {trained} for this model, not {asked}"
            )
        return asked

    def _sized(self, context: int, cache_tokens: int, batch: int) -> Capacity:
        """Layers that slide get a cache of their own, if that would be smaller."""
        plain = Capacity(context, cache_tokens, batch, rows=batch, slots=self._slots(batch))
        window = max((x.window for x in self._caches if x.window), default=context)
        pages = plain.pages_for_windows(window, max(batch, FEWEST_WINDOWS))
        is_smaller = window < context and pages < plain.pages_for(cache_tokens)
        return replace(plain, window=window, window_pages=pages) if is_smaller else plain

    def _slots(self, batch: int) -> int:
        """The spare ones are for snapshots and drafts, and take up to a quarter of the room."""
        if not self._state_bytes:
            return 0
        affordable = (n for n in SPARE_SLOTS if n * self._state_bytes <= self._cache_room / 4)
        return 2 * batch + max(affordable, default=SPARE_SLOTS[0])

    def _cache_bytes(self, capacity: Capacity) -> int:
        recent = capacity.window_pages * capacity.page or capacity.cache_tokens
        kept = (x.elements * (recent if x.window else capacity.cache_tokens) for x in self._caches)
        return int(sum(kept) * KV_DTYPES[self.kv_dtype] / 8) + capacity.slots * self._state_bytes

    def _most_tokens(self, batch: int) -> int:
        """A power of two, so that tuned kernels still fit when a little less memory is free."""
        sizes = (self._sized(1 << n, 1 << n, batch) for n in range(LONGEST_CONTEXT.bit_length()))
        return max(
            (x.context for x in sizes if self._cache_bytes(x) <= self._cache_room), default=1
        )

    def _affordable(self, capacity: Capacity, kind: str) -> Capacity:
        what = f"the weights and a {kind} of {capacity.cache_tokens} tokens"
        nbytes = self._weights + self._cache_bytes(capacity)
        registry.require_memory(settings.resolve(self.device), nbytes, what)
        return capacity

    def widened(self, cache_tokens: int | None, batch: int | None) -> Capacity:
        batch = batch or registry.backend(settings.resolve(self.device).device).usual_batch
        usual = max(self.context, min(SHARED_TOKENS, self._most_tokens(batch)))
        return self._affordable(self._sized(self.context, cache_tokens or usual, batch), "cache")

    def with_own_head(self) -> Self:
        """Unless there is no room for it, or it is stored otherwise: it only saves time."""
        read = cache(self.stored)
        if (head := self.model.further_head(read)) is None:
            return self
        twin = copy(self)
        twin.extras, twin._caches = self.extras._replace(further=head), [*self._caches, head.cached]
        twin._weights += self._weights * head.parameters // self.model.parameters
        try:
            twin._affordable(self.capacity, "cache")
            twin._function(FURTHER, read())
        except (ResourceError, ModelError) as error:
            message = f"the head of {self.name} for further tokens isn't used: {error}"
            warnings.warn(message, stacklevel=2)
            return self
        return twin

    def adapt(self, adapter: Files) -> None:
        if adapter.single is None:
            adapter.path(adapters.CONFIG)
        self.adapter = adapter

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """With the adapter."""

    def stored(self) -> Checkpoint:
        return self.model.respelled(self.checkpoint())

    def program(self, entries: Sequence[str], budget: float | None, threads: int | None) -> Program:
        return self.built(entries, budget, threads, keeps_weights=True)

    def _function(self, entry: str, stored: Checkpoint) -> Function:
        form = Weights(snell.Graph(), stored, self.quant), self.capacity, self.kv_dtype
        return graphs.traced(entry, self.model, self.extras, *form)._function()

    def built(
        self, entries: Sequence[str], budget: float | None, threads: int | None, keeps_weights: bool
    ) -> Program:
        """The cache keeps its repacked weights for the next start, if it `keeps_weights`."""
        chosen, stored = settings.resolve(self.device, budget, threads), self.stored()

        def trace() -> building.Functions:
            return {entry: self._function(entry, stored) for entry in entries}

        tower, further = self.extras
        form = self.quant, self.capacity, self.kv_dtype, tower and tower.identity, bool(further)
        identity = repr((self.model.identity, *entries, *form, stored.tensors, stored.adapters))
        origin = Origin(stored.files, self.quant) if keeps_weights else None
        return building.build_known(identity, trace, chosen, origin)


def default_kv_dtype(quant: str) -> str:
    return "f16" if quant in FORMATS else "f32"
