"""The markup of a model's calls. A *section* is one run of them:

opening NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* closing
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from snell.llm.constraints.rules import escaped
from snell.llm.text.authorship import joined, own
from snell.serve.calls.notations import Notation, kind_of

Tool = Mapping[str, Any]  # the `function` of one, as the API has it
Called = tuple[str, Any]  # a tool's name, and the arguments

# In markup, these stand for the tool's name, the call's id and the call's number.
NAME, ID, INDEX = "\ue000", "\ue001", "\ue002"
# Templates write an earlier call's id, which models mostly leave out of a new one.
_OPTIONAL_ID = rf', "\w*id": "{ID}"|\[\w+\]{ID}'
_VARYING = re.compile(rf"({_OPTIONAL_ID}|[{NAME}{ID}{INDEX}]|[ \n]*\n[ \n]*|(?<=[:,]) )")
_PLACEHOLDERS = {ID: "[A-Za-z0-9_-]{1,64}", INDEX: "[0-9]{1,4}", " ": " ?"}


class Marks(NamedTuple):
    before: str  # from the key to the value
    after: str


@dataclass(frozen=True)
class Keyed:
    """Arguments that each have markup of their own: `first KEY before VALUE after next KEY …`."""

    first: str
    next: str
    marks: Mapping[str, Marks]  # by the type of the value
    notation: Notation
    has_bare_strings: bool  # which have no quotes or escapes, and end at their mark
    guard: Marks | None = None  # around a bare string that has awkward characters


@dataclass(frozen=True)
class CallForm:
    opening: str
    after_name: str
    closing: str
    between: str | None = None  # with none, each call is a section of its own
    keyed: Keyed | None = None  # with none, the arguments are one JSON object

    @property
    def markup(self) -> list[str]:
        found = [self.opening, self.after_name, self.closing, self.between or ""]
        if keyed := self.keyed:
            found += [keyed.first, keyed.next, keyed.notation.quote]
            found += [x for marks in keyed.marks.values() for x in marks]
        return found

    def written(self, calls: Sequence[Called]) -> str:
        """Control tokens count in its markup, and not in the names and arguments."""
        parts, between = [], self.between or f"{self.closing}\n{self.opening}"
        for index, (name, arguments) in enumerate(calls):
            lead = between if index else self.opening
            parts += [_filled(lead + NAME + self.after_name, name, index)]
            parts += self._arguments(arguments)
        return joined([*parts, _filled(self.closing, "", len(calls) - 1)])

    def _arguments(self, arguments: Any) -> list[str]:
        if (keyed := self.keyed) is None:
            return [json.dumps(arguments, ensure_ascii=False)]
        parts: list[str] = []
        for key, value in as_object(arguments).items():
            before, after = keyed.marks[kind_of(value)]
            is_bare = keyed.has_bare_strings and isinstance(value, str)
            text = value if is_bare else keyed.notation.written(value)
            parts += [own(keyed.next if parts else keyed.first), key, own(before), text, own(after)]
        return parts


def as_object(arguments: Any) -> dict[str, Any]:
    """Keyed markup has no way to write anything else, such as JSON that was cut short."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _filled(markup: str, name: str, index: int) -> str:
    numbered = markup.replace(INDEX, str(index)).replace(ID, f"call{index:05}")
    return own(numbered).replace(NAME, name)


def regex(markup: str, name: str = "") -> str:
    """What a model may write for this markup: its line breaks may vary, and so may some spaces."""
    parts = []
    for n, part in enumerate(_VARYING.split(markup)):
        if n % 2 == 0:
            parts.append(escaped(part))
        elif part == NAME:
            parts.append(escaped(name))
        elif part in _PLACEHOLDERS:
            parts.append(_PLACEHOLDERS[part])
        elif ID in part:
            parts.append(f"(?:{escaped(part).replace(ID, _PLACEHOLDERS[ID])})?")
        else:
            parts.append(rf"[ \n]{{0,{len(part) + 1}}}")
    return "".join(parts)
