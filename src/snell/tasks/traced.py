"""What a model's first start learns from transformers. It is cached, and needs no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snell.models.traced.trace import Trace

Floats = NDArray[np.float32]

MAIN, LISTEN, STEP = "main", "listen", "step"  # entry points
IDS, TYPES, MASK = "input_ids", "token_type_ids", "attention_mask"
SOUND, TOKEN, POSITION, RESULT = "sound", "token", "position", "result"
STATE = "state."  # how the name of an input or an output starts if it lasts from call to call

# sentence-transformers' names for what a transformer gives
FEATURES, CLASSES, NEXT_TOKEN = "feature-extraction", "sequence-classification", "text-generation"

MOST_TEXTS = 64  # in one call of an encoder
CHUNK_SECONDS = 30  # in one call of a CTC model


@dataclass(frozen=True)
class Call:
    entry: str
    inputs: Mapping[str, NDArray[Any]]
    expected: Floats | None = None  # its result, by transformers' own forward pass
    counted: Any = ...  # a subscript for the part of the result that isn't padding


@dataclass(frozen=True)
class Traced:
    traces: Mapping[str, Trace]  # of each entry point
    sample: Sequence[Call]


@dataclass(frozen=True)
class Tokenizer:
    """As transformers makes it, which is not always as tokenizer.json has it."""

    json: str
    cuts_start: bool  # of a text that is too long, and else its end
    splits_special: bool
    special_ids: frozenset[int]
    template: object
    named: Mapping[str, str]  # the tokens that the template may name


@dataclass(frozen=True)
class Reading:
    """What an encoder is to be traced for."""

    task: str = FEATURES
    longest: int | None = None  # tokens, if not the tokenizer's limit
    answers: tuple[int, ...] = ()  # the tokens whose logits are wanted, of the next token's


@dataclass(frozen=True)
class TracedEncoder(Traced):
    tokenizer: Tokenizer
    longest: int
    vocabulary: int
    features: int  # in the last dim of its result
    padding: int | None  # the token to pad with, unless padding would change a text's result


@dataclass(frozen=True)
class TracedWhisper(Traced):
    tokenizer: Tokenizer
    mel_filters: Floats  # of the shape (frequencies, mels)
    hop: int  # samples from one frame to the next
    frames: int  # in a window
    stride: int  # frames from one timestamp to the next
    positions: int
    language_codes: Mapping[str, str]  # by their names
    language_names: Mapping[str, str]  # by their codes


@dataclass(frozen=True)
class TracedCtc(Traced):
    spellings: Sequence[str]  # the blank's is empty, and that of the gap between words is a space
    normalises: bool
    hop: int  # samples from one frame to the next
    shortest: int  # samples
