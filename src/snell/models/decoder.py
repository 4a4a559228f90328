"""What the engine needs of a language model, whether a family describes it or a trace does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from snell import Tensor
from snell.models.step import Step
from snell.models.stored import Checkpoint
from snell.models.weights import Weights


class Cached(NamedTuple):
    """What a layer keeps of each token."""

    elements: int
    window: int | None  # the tokens that it sees, if not all


class FurtherHead(NamedTuple):
    """A model's own way to guess the token after its next."""

    logits: Callable[[Weights, Step], Tensor]
    parameters: int
    cached: Cached
    share: float  # of the time that a token of the model's takes


class Decoder(ABC):
    vocabulary: int
    short: int | None = None  # the length past which keys turn at other frequencies,
    rereads: bool = False  # which are then fixed, and else depend on the length

    @property
    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """Of its config, for the part that reads text."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """With the checkpoint, it settles the graphs."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """In its matrices."""

    @property
    @abstractmethod
    def positions(self) -> int:
        """The longest text that it can take."""

    @property
    @abstractmethod
    def caches(self) -> Sequence[Cached]: ...

    @property
    def spans(self) -> range | None:
        """What the span of a call may be, unless the compiler is sure to skip what masks hide."""
        return None

    @property
    def state_bytes(self) -> int:
        """What its recurrent layers keep of a text, however long that is."""
        return 0

    def further_head(self, read: Callable[[], Checkpoint]) -> FurtherHead | None:
        """Only a model that may have one needs to `read` its checkpoint."""
        return None

    def respelled(self, stored: Checkpoint) -> Checkpoint:
        """With the names and the layouts by which the model asks for its tensors."""
        return stored

    @abstractmethod
    def require_whole(self, weights: Weights) -> None:
        """Raises if a graph has left out a tensor that should count."""

    @abstractmethod
    def logits(self, weights: Weights, step: Step, every: bool) -> Tensor:
        """Those after the last token, or after `every` one."""
