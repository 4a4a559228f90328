"""How text is cut before its bytes are merged, by the names that llama.cpp gives the ways."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token is taken as it is
    adds_bos: bool = False  # unless the file says otherwise
    composed: bool = False  # to Unicode's NFC


def _cut(*patterns: str) -> Splitting:
    return Splitting(patterns)


_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s+(?!\S)|\s+"
_BLANKS = rf"\s*[\r\n]+|{_SPACES}"
_WORDS, _MARKS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORDS = rf"(?:{_CASED})(?i:{_ENDINGS})?"
_CLAUSES = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek lists the letters that have a case, but for these.
_LEFT_OUT = r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
_LEFT_OUT += r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}"

_LLAMA3 = _cut(rf"{_WORDS}|{_DIGITS}|{_MARKS}[\r\n]*|{_BLANKS}")
_QWEN2 = _cut(rf"{_WORDS}|{_DIGIT}|{_MARKS}[\r\n]*|{_BLANKS}")
_TEKKEN = _cut(rf"{_CASED}|{_DIGIT}|{_MARKS}[\r\n/]*|{_BLANKS}")
_GPT4O = _cut(rf"{_CASED_WORDS}|{_DIGITS}|{_MARKS}[\r\n/]*|{_BLANKS}")
_DEEPSEEK_LLM = _cut(
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK3 = _cut(
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)
_QWEN35 = _cut(
    rf"(?i:{_ENDINGS})|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|"
    + _BLANKS
)

_NAMES = {
    "default": _cut(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": _cut(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "gpt-2 phi-2 olmo mpt jais trillion granite-docling gigachat a.x-4.0 mellum": _cut(_GPT2),
    "exaone4 modern-bert roberta-bpe jina-es jina-de": _cut(_GPT2),
    "jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _cut(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _cut(_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": replace(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, whole_words=True),
    "minicpm5": replace(_cut(_DIGITS, *_LLAMA3.patterns), whole_words=True),
    "qwen2 deepseek-r1-qwen": replace(_QWEN2, composed=True),
    "megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2": _QWEN2,
    "bailingmoe bailingmoe2 llada-moe": _QWEN2,
    "qwen35": _QWEN35,
    "seed-coder": _cut(rf"{_WORDS}|{_DIGIT}|{_MARKS}|{_BLANKS}"),
    "tekken pixtral": replace(_TEKKEN, whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "deepseek-llm": _DEEPSEEK_LLM,
    "deepseek-coder": _cut(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _DEEPSEEK3,
    "bloom poro-chat gpt3-finnish": _cut(_CLAUSES),
    "viking": _cut(_CLAUSES, _DIGIT),
}
SPLITTINGS = {name: x for names, x in _NAMES.items() for name in names.split()}
