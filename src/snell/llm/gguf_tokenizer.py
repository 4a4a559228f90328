"""The tokenizer that a GGUF file describes, rebuilt from the parts of the `tokenizers` library."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from snell import ModelError
from snell.llm import end_tokens
from snell.llm.decoding.defaults import gguf_settings
from snell.llm.text.chat_template import as_stored
from snell.llm.text.gguf_splittings import SPLITTINGS
from snell.llm.tokenizer import UNUSED, Tokenizer
from snell.models.config import Config
from snell.models.gguf.reader import Header

_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
# A file may give the word "chatml" in place of this template.
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # in templates, in files
_SILENT = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED


def _byte_pairs(keys: Config, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether it adds BOS by default."""
    splitting = SPLITTINGS["default"]
    if keys.get("tokenizer.ggml.pre"):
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
    return native, splitting.adds_bos


def _sentence_pieces(keys: Config, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins whichever neighbours make the piece of the best score. Of equals it takes
    the leftmost, and putting the longest first does the same to a run of spaces."""
    scores = keys.get("tokenizer.ggml.scores") or [0] * (max(vocabulary.values()) + 1)
    pieces = (x for x in vocabulary if not x.startswith(UNUSED))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda x: (-scores[vocabulary[x]], -len(x)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    return _of_pieces(vocabulary, merges, keys.flag("tokenizer.ggml.add_space_prefix", True)), True


def _raw_pairs(keys: Config, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Gemma 4's: SentencePiece's pieces, with a list of their merges."""
    listed = keys.get("tokenizer.ggml.merges", [])
    pairs = ((x[: (cut := x.find(" ", 1))], x[cut + 1 :]) for x in listed)
    merges = [(a, b) for a, b in pairs if all(x in vocabulary for x in (a, b, a + b))]
    native = _of_pieces(vocabulary, merges, prefixed=False)
    native.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return native, True


def _of_pieces(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], prefixed: bool
) -> tokenizers.Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    native = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(_SPACE)] * prefixed
    native.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    native.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return native


def _tokens(header: Header) -> list[str]:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], str)):
        raise ModelError(f"{header.path} has no tokenizer")
    return tokens


def _types(header: Header) -> list[int]:
    count = len(_tokens(header))
    types = header.metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * count
    if not isinstance(types, list) or len(types) < count:
        raise ModelError(f"the tokenizer of {header.path} is invalid: a token has no type")
    return types


def _special_id(header: Header, name: str) -> int | None:
    """The file's, if that is a token, and else llama.cpp's default."""
    count = len(_tokens(header))
    given = header.metadata.get(f"tokenizer.ggml.{name}_token_id")
    if isinstance(given, int) and 0 <= given < count:
        return given
    if header.metadata.get("tokenizer.ggml.model") == "llama":
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name, count)
        return usual if usual < count else None
    # The default for byte pairs is Falcon's, and in most other vocabularies it is a comma.
    is_falcons = count > 11 and _types(header)[11] == TokenType.CONTROL
    return 11 if is_falcons and name in ("bos", "eos") else None


def _spelled_ends(header: Header) -> list[str]:
    vocabulary = set(_tokens(header))
    ends = end_tokens.spellings(vocabulary)
    for name, spellings in end_tokens.INFILL_ENDS.items():
        if _special_id(header, name) is None:
            ends += [x for x in spellings if x in vocabulary]
    return ends


def _templates(header: Header) -> dict[str, str]:
    keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
    found = {name: x for name, key in keys.items() if (x := header.metadata.get(key))}
    if found and found.get("default", "chatml") == "chatml":
        found["default"] = found.get("tool_use", _CHATML)
    return found


def _vocabulary(header: Header) -> dict[str, int]:
    """A token that is unused, empty or a repeat gets a stand-in, so that the ids have no gaps."""
    vocabulary: dict[str, int] = {}
    for n, (token, kind) in enumerate(zip(_tokens(header), _types(header), strict=False)):
        is_used = token and kind != TokenType.UNUSED and token not in vocabulary
        vocabulary[token if is_used else f"{UNUSED}{n}"] = n
    return vocabulary


def _whole(header: Header, vocabulary: Mapping[str, int], templates: str) -> list[AddedToken]:
    """Tokens that are never split. Some files type a template's markers as ordinary text."""
    types, markers = _types(header), set(re.findall(r"<[^<>\s]{2,}>", templates))
    silent = {x for x, n in vocabulary.items() if types[n] in _SILENT or x.startswith(UNUSED)}
    silent.update(_spelled_ends(header))
    # No key says that Phi-3's tokens take the spaces after them, so llama.cpp goes by its name.
    is_phi3 = bool(re.search("phi-?3", str(header.metadata.get("general.name")), re.IGNORECASE))
    keeps_spaces = "<unk>", "<s>", "<|endoftext|>"
    return [
        AddedToken(
            x, special=x in silent, normalized=False, rstrip=is_phi3 and x not in keeps_spaces
        )
        for x, n in vocabulary.items()
        if x in silent or x in markers or types[n] == TokenType.USER_DEFINED
    ]


def tokenizer(header: Header) -> Tokenizer:
    keys, tokens = Config(header.metadata, str(header.path)), _tokens(header)
    models = {"gpt2": _byte_pairs, "llama": _sentence_pieces, "gemma4": _raw_pairs}
    build, templates = keys.choice("tokenizer.ggml.model", "gpt2", models), _templates(header)
    ids = {name: _special_id(header, key) for name, key in _NAMED.items()}
    known = {name: (tokens[n], n) for name, n in ids.items() if n is not None}
    try:
        vocabulary = _vocabulary(header)
        native, usual_bos = build(keys, vocabulary)
        native.add_tokens(_whole(header, vocabulary, "\n".join(templates.values())))
        usual = {"bos": usual_bos, "eos": False}
        asked = (x for x in usual if keys.flag(f"tokenizer.ggml.add_{x}_token", usual[x]))
        added = {x: known[x] for x in asked if x in known}
        native.post_processor = _surrounding(added)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"the tokenizer of {header.path} is invalid: {error}") from None
    special = {f"{name}_token": token for name, (token, _) in known.items()}
    chat_bos = ids["bos"] if "bos" in added else None
    return Tokenizer(str(header.path), native, as_stored(templates), special, chat_bos)


def _surrounding(added: Mapping[str, tuple[str, int]]) -> processors.TemplateProcessing:
    parts = [x for x in ("bos", "$A", "eos") if x in (*added, "$A")]
    special = [{"id": x, "ids": [n], "tokens": [token]} for x, (token, n) in added.items()]
    return processors.TemplateProcessing(parts, special_tokens=special)


def generation_config(header: Header) -> dict[str, Any]:
    """What a generation_config.json would say."""
    tokens = _tokens(header)
    stops = [_special_id(header, x) for x in ("eos", "eot", "eom", *end_tokens.INFILL_ENDS)]
    stops += map(tokens.index, _spelled_ends(header))
    return end_tokens.added_to(gguf_settings(header.metadata), [x for x in stops if x is not None])
