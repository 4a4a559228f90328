"""From llama.cpp's GBNF to Lark. llguidance's converter does it, once its reading is put right."""

import re

from llguidance import gbnf_to_lark as converter

MOST_RULES = 1500  # the converter's time grows with their square
_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LITERAL, _CLASS = r'"(?:\\.|[^"\\])*(")?', r"\[(?:\\.|[^\]\\])*(\])?"
_PIECE = re.compile(rf"{_LITERAL}|{_CLASS}|#[^\n]*|[\w-]+|\.", re.DOTALL)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_ANY = "[\\x00-\U0010ffff]"  # a dot matches a line break too


def is_gbnf(text: str) -> bool:
    return bool(_RULE.search(text))


def as_lark(text: str) -> str:
    """A rule with no recursion becomes one lexeme, and llguidance's lexer never backtracks. So the
    root gets a rule of its own, which makes a grammar with no recursion exact."""
    if len(_RULE.findall(text)) > MOST_RULES:
        raise ValueError(f"it has over {MOST_RULES} rules")
    respelled = _PIECE.sub(_respelled, text)
    try:
        return converter.gbnf_to_lark(f"{respelled}\nroot ::= gbnf-root\n")
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(str(error).replace("gbnf-", "")) from None


def _respelled(found: re.Match[str]) -> str:
    piece = found[0]
    match piece[0]:
        case "#":
            return ""
        case ".":
            return _ANY
        case '"' | "[" if found.lastindex is None:
            raise ValueError(f"{piece!r:.40} is never closed")
        case '"' | "[":
            characters = (_character(x, piece[0] == "[") for x in _CHARACTER.findall(piece[1:-1]))
            return piece[0] + "".join(characters) + piece[-1]
    return piece if piece.isdigit() else f"gbnf-{piece}"  # so that no name is Lark's `start`


def _character(spelling: str, in_class: bool) -> str:
    """The converter passes escapes on to Lark, which has other ones. Both have \\xHH."""
    if in_class and spelling in "^-":
        return spelling
    if len(spelling) > 2:
        character = chr(int(spelling[2:], 16))
    else:
        character = _ESCAPES.get(spelling[1], spelling[1]) if len(spelling) == 2 else spelling
    is_plain = character.isalnum() or not character.isascii()
    return character if is_plain else f"\\x{ord(character):02x}"
