"""A model's names as they may stand in C: as identifiers, in strings and in comments."""

import json
import re
import unicodedata
from collections.abc import Iterable

from snell.errors import ArgumentError

LONGEST = 100  # characters that an identifier takes from a name
# A library's name is that of its handle's type, and starts those of its functions.
_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    main handle linux unix std sem shm mq iconv NULL OWN PUBLIC ARCHIVE all_dims all_ports
    """.split()  # noqa: SIM905
)


def identifier(name: str) -> str:
    """It may be empty, or start with a digit. Two underscores in a row are reserved in C++."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub("[^0-9A-Za-z]+", "_", plain)[:LONGEST].strip("_")


def library_name(given: str | None, stem: str) -> str:
    """One that is given is taken as it is, or refused."""

    def is_usable(name: str) -> bool:
        return name[:1].isalpha() and name not in _RESERVED and not name.endswith("_t")

    if given is None:
        own = identifier(stem)
        return (
            own
            if is_usable(own)
            else f"model_{own}_lib"
            if own.endswith("_t")
            else identifier(f"model_{own}")
        )
    if given != identifier(given) or not is_usable(given):
        raise ArgumentError(
            f"{given!r} can't be the name of a type in C and C++: give another --name"
        )
    return given


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A repeat gets a number."""
    seen, found = set(taken), []
    for name in names:
        own, number = name, 1
        while own in seen:
            number += 1
            own = f"{name}_{number}"
        seen.add(own)
        found.append(own)
    return found


def in_comment(text: str) -> str:
    """Nothing in it can end the comment or its line, start another, or make a trigraph."""
    escaped = json.dumps(text)[1:-1]
    return escaped.replace("*/", "*\\/").replace("/*", "/\\*").replace("??", "?\\?")


def in_string(text: str | bytes) -> str:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    is_plain = re.compile(rb"[ -~]").fullmatch
    parts = (chr(x) if is_plain(bytes([x])) and x not in b'"\\?' else f"\\{x:03o}" for x in data)
    return f'"{"".join(parts)}"'
