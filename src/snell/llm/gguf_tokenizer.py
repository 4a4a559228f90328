"""The tokenizer that a GGUF file describes, rebuilt from the parts of the `tokenizers` library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from snell import ModelError
from snell.llm.tokenizer import Tokenizer
from snell.models.config import Config
from snell.models.gguf.reader import Header

_SPACE = "▁"
_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _MARKS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
# Tokens that end a turn, in the templates that use them.
_TURN_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"
_TEXT_ENDS = "<|endoftext|>", "<|end_of_text|>"
_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class _Splitting:
    """How text is cut before its bytes are merged. The file only names it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken as it is, and BOS is the default
    composed: bool = False  # to Unicode's NFC


_LLAMA3 = _Splitting((rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}",), whole_words=True)
_QWEN2 = _Splitting((rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}",), composed=True)
SPLITTINGS = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": _Splitting((rf"{_CASED}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}",), whole_words=True),
}


def _byte_pairs(keys: Config, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    splitting = keys.choice("tokenizer.ggml.pre", "default", SPLITTINGS)
    pairs = (x.partition(" ")[::2] for x in keys.get("tokenizer.ggml.merges", []))
    merges = [(a, b) for a, b in pairs if a + b in vocabulary]  # the others make no token
    model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words)
    native = tokenizers.Tokenizer(model)
    if splitting.composed:
        native.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(x), "isolated") for x in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    native.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    native.decoder = decoders.ByteLevel()
    return native, splitting.whole_words


def _sentence_pieces(keys: Config, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins whichever neighbours make the piece of the best score. Of equals it takes
    the leftmost, and putting the longest first does the same to a run of spaces."""
    scores = keys.get("tokenizer.ggml.scores") or [0] * (max(vocabulary.values()) + 1)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda x: (-scores[vocabulary[x]], -len(x)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    native = tokenizers.Tokenizer(model)
    prefixed = keys.flag("tokenizer.ggml.add_space_prefix", True)
    prefix = [normalizers.Prepend(_SPACE)] * prefixed
    native.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    native.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return native, True


def _tokens(header: Header) -> list[str]:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], str)):
        raise ModelError(f"{header.path} has no tokenizer")
    return tokens


def _whole(types: Mapping[str, int], template: object) -> list[AddedToken]:
    """Tokens that are never split. Some files type a template's markers as ordinary text."""
    markers = set(re.findall(r"<[^<>\s]{2,}>", str(template)))
    silent = {x for x, kind in types.items() if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
    silent |= {*_TURN_ENDS, *_TEXT_ENDS}
    return [
        AddedToken(x, special=x in silent, normalized=False)
        for x, kind in types.items()
        if x in silent or x in markers or kind == TokenType.USER_DEFINED
    ]


def tokenizer(header: Header) -> Tokenizer:
    keys, tokens = Config(header.metadata, str(header.path)), _tokens(header)
    models = {"gpt2": _byte_pairs, "llama": _sentence_pieces}
    build, template = keys.choice("tokenizer.ggml.model", "gpt2", models), keys.get(_TEMPLATE)
    try:
        types = keys.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
        listed = list(enumerate(zip(tokens, types, strict=True)))
        used = {x: n for n, (x, kind) in reversed(listed) if x and kind != TokenType.UNUSED}
        native, adds_bos = build(keys, used)
        native.add_tokens(_whole({x: types[n] for x, n in used.items()}, template))
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {x: keys.get(f"tokenizer.ggml.{key}_token_id") for x, key in names.items()}
        ids = {x: n for x, n in ids.items() if n is not None and 0 <= n < len(tokens)}
        _add_ends(native, keys, {x: (tokens[n], n) for x, n in ids.items()}, adds_bos)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"the tokenizer of {header.path} is invalid: {error}") from None
    special = {f"{x}_token": tokens[n] for x, n in ids.items()}
    return Tokenizer(str(header.path), native, template, special)


def _add_ends(
    native: tokenizers.Tokenizer, keys: Config, known: Mapping[str, tuple[str, int]], bos: bool
) -> None:
    usual = {"bos": bos, "eos": False}
    ends = [x for x in usual if keys.flag(f"tokenizer.ggml.add_{x}_token", usual[x]) and x in known]
    parts = [x for x in ("bos", "$A", "eos") if x in (*ends, "$A")]
    special = [{"id": x, "ids": [known[x][1]], "tokens": [known[x][0]]} for x in ends]
    native.post_processor = processors.TemplateProcessing(parts, special_tokens=special)


def generation_config(header: Header) -> dict[str, Any]:
    """What a generation_config.json would say."""
    metadata, tokens = header.metadata, _tokens(header)
    ends = *_TEXT_ENDS, *(x for x in _TURN_ENDS if x in str(metadata.get(_TEMPLATE)))
    stops = [metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")]
    stops += [tokens.index(x) for x in ends if x in tokens]
    names = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
    own = (x.partition("general.sampling.")[2] for x in metadata)
    given = {names.get(x, x): metadata.get(f"general.sampling.{x}") for x in own if x}
    samples = not given.keys().isdisjoint(("temperature", "top_k", "top_p", "min_p"))
    return given | {"do_sample": samples, "eos_token_id": [x for x in stops if x is not None]}
