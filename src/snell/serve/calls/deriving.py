"""Works out the form of a model's calls from what its template writes for made-up ones."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from snell.llm import probes
from snell.llm.probes import NAMES, WORDS, Probe, shared_start
from snell.llm.thought_forms import thought_form
from snell.serve.calls import parsing
from snell.serve.calls.forms import ID, INDEX, NAME, Called, CallForm, Keyed, Marks
from snell.serve.calls.history import Ids, Style
from snell.serve.calls.notations import JSON, PYTHON, Notation, kind_of

_KEYS, _TEXTS = ("zqkeya", "zqkeyb"), ("zqtexta", "zqtextb")
_OBJECT = {"zqinner": "zqvalue"}
_NOT_STRINGS = 73519, 73.519, True, None, [73519], _OBJECT
_AWKWARD = "zq<\n&zq"
_SAMPLE = {_KEYS[0]: _TEXTS[0], _KEYS[1]: [_OBJECT, 7, True]}
LONGEST_MARKUP = 200  # characters. More is a template's instructions, and no model's writing


@dataclass(frozen=True)
class Derived:
    form: CallForm
    style: Style


def derived(probe: Probe) -> Derived | None:
    """None if the template writes no calls, or none that can be read back."""
    for as_text, no_content, ids in product((False, True), (False, True), Ids):
        with suppress(ValueError):
            return _Deriver(probe, Style(ids, as_text, no_content)).derived()
    return None


def calling(calls: Sequence[Called]) -> dict[str, Any]:
    """An assistant's message, as a client would send it."""
    made = [
        {"id": f"call_zq{n:020}", "type": "function", "function": {"name": name, "arguments": x}}
        for n, (name, x) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def result_of(message: dict[str, Any], content: str) -> dict[str, Any]:
    """Of its first call."""
    return {"role": "tool", "content": content, "tool_call_id": message["tool_calls"][0]["id"]}


def _split(text: str, *marks: str) -> list[str]:
    """The text around these marks, which must come in this order."""
    parts = []
    for mark in marks:
        before, found, text = text.partition(mark)
        if not found:
            raise ValueError(f"the template doesn't write {mark}")
        parts.append(before)
    return [*parts, text]


def _less(text: str, ending: str) -> str:
    if not text.rstrip().endswith(ending.strip()):
        raise ValueError("the template ends its calls in different ways")
    return text.rstrip().removesuffix(ending.strip())


class _Deriver:
    """Its methods raise ValueError where the template doesn't take this style, or has no form."""

    def __init__(self, probe: Probe, style: Style) -> None:
        self.probe, self.style = probe, style

    def derived(self) -> Derived:
        before, rest = self._written([(NAMES[0], {_KEYS[0]: _TEXTS[0]})])
        if repr({_KEYS[0]: _TEXTS[0]}) in rest:
            raise ValueError("the template expects the arguments as JSON text")
        opening = self._opening(before)
        if found := re.search(rf'\{{\s*"{_KEYS[0]}": ?"{_TEXTS[0]}"\s*\}}', rest):
            form = CallForm(opening, rest[: found.start()], rest[found.end() :].rstrip())
        else:
            form = self._keyed_form(opening, rest)
        style = replace(self.style, one_call=not self._writes_two())
        form = form if style.one_call else self._with_several(form)
        self._verify(form)
        both = calling([(NAMES[0], {})]) | {"content": WORDS}
        both |= dict.fromkeys(probes.THOUGHT_FIELDS, probes.THOUGHT)
        text = self.probe.answer(self.style.presented([both])[0])
        answered = self.probe.answer(*self.style.presented([both, result_of(both, _TEXTS[0])]))
        is_late = WORDS in (answered or "").partition(_TEXTS[0])[2]
        return Derived(form, replace(style, words_or_thought=text is None, late_words=is_late))

    def _written(self, calls: Sequence[Called]) -> tuple[str, str]:
        """What comes before the first name, and after it, with placeholders for what varies."""
        (message,) = self.style.presented([calling(calls)])
        text = self.probe.answer(message) or ""
        if self.style.ids is not Ids.NAMED:
            for call in message["tool_calls"]:
                text = text.replace(call["id"], ID)
        text = re.sub(r'(?<=[:"])\d(?=["<])', INDEX, text)
        before, rest = _split(text, NAMES[0])
        return before, self.probe.before_end(rest).replace(NAMES[0], NAME)

    def _after_name(self, arguments: dict[str, Any]) -> str:
        return self._written([(NAMES[0], arguments)])[1]

    def _opening(self, text: str) -> str:
        """Less what starts any answer, and any empty thought."""
        starts = [shared_start(text, self.probe.prompt(x) or "") for x in (True, False)]
        before_words = (self.probe.answer({"content": WORDS}) or "").partition(WORDS)[0].rstrip()
        starts += [before_words] if text.startswith(before_words) else []
        thought = thought_form(self.probe.tokenizer)
        if thought and thought.tags.closing in text:
            starts.append("".join(text.rpartition(thought.tags.closing)[:2]))
        return text.removeprefix(max(starts, key=len)).lstrip()

    def _keyed_form(self, opening: str, one: str) -> CallForm:
        two = self._after_name(dict(zip(_KEYS, _TEXTS, strict=True)))
        lead, before, middle, _ = _split(two, _KEYS[0], _TEXTS[0], _KEYS[1])
        ending = _split(one, _TEXTS[0])[1]
        after = shared_start(middle, ending).rstrip()
        closing = ending.removeprefix(after).rstrip()
        after_name = shared_start(lead, _less(self._after_name({}), closing)).rstrip()
        notation = self._notation()
        marks = {"string": Marks(before, after)}
        for value in _NOT_STRINGS:  # a template may leave a null out
            found = self._marks(value, notation, closing) or marks.get("integer")
            if found is None:
                raise ValueError("the template doesn't write a number")
            marks[kind_of(value)] = found
        quote = before.removeprefix(marks["integer"].before)
        is_quoted = bool(quote) and after == quote + marks["integer"].after
        if is_quoted:
            marks["string"] = marks["integer"]
            notation = PYTHON if notation.has_escapes else notation
        elif not after.strip():
            raise ValueError("nothing ends a string")
        first, following = lead.removeprefix(after_name), middle.removeprefix(after)
        guard = None if is_quoted else self._guard(marks["string"])
        keyed = Keyed(first, following, marks, notation, not is_quoted, guard)
        return CallForm(opening, after_name, closing, keyed=keyed)

    def _notation(self) -> Notation:
        ((key, value),) = _OBJECT.items()
        between = _split(self._after_name({_KEYS[0]: _OBJECT}), key, value)[1]
        quote = _split(between, ":")[1].strip()
        return Notation(quote) if quote else JSON

    def _marks(self, value: Any, notation: Notation, closing: str) -> Marks | None:
        text = self._after_name({_KEYS[0]: value}).partition(_KEYS[0])[2]
        for start in reversed(range(len(text))):  # markup before it may name its type, as `null`
            with suppress(ValueError):
                found, end = notation.read(text, start)
                if json.dumps(found) == json.dumps(value):
                    return Marks(text[:start], _less(text[end:], closing).rstrip())
        return None

    def _guard(self, marks: Marks) -> Marks | None:
        text = self._after_name({_KEYS[0]: _AWKWARD})
        with suppress(ValueError):
            _, before, after, _ = _split(text, _KEYS[0] + marks.before, _AWKWARD, marks.after)
            return Marks(before, after) if before and after else None
        return None

    def _writes_two(self) -> bool:
        with suppress(ValueError):
            (message,) = self.style.presented([calling([(x, {}) for x in NAMES])])
            return len(_split(self.probe.answer(message) or "", *NAMES)) == 3
        return False

    def _with_several(self, form: CallForm) -> CallForm:
        text = self._written([(x, {_KEYS[0]: _TEXTS[0]}) for x in NAMES])[1]
        if NAMES[1] not in text:  # the first call ends the answer
            return form
        one = _split(self._after_name({_KEYS[0]: _TEXTS[0]}), _TEXTS[0])[1]
        end_of_arguments = _less(one, form.closing).rstrip()
        _, between, _, closing = _split(text, _TEXTS[0], NAMES[1], _TEXTS[0])
        between = between.removeprefix(end_of_arguments)
        if "".join(between.split()) == "".join((form.closing + form.opening).split()):
            return form
        # DeepSeek's first templates close a section only if it has several calls.
        closing = closing.removeprefix(end_of_arguments).rstrip()
        return replace(form, between=between, closing=closing)

    def _verify(self, form: CallForm) -> None:
        """A model has to be able to write it, and what the template writes has to read back."""
        is_ended = self.probe.before_end(form.opening) != form.opening
        is_unmarked = not form.opening and not probes.TAG.search(form.after_name)
        if is_ended or is_unmarked or max(map(len, form.markup)) > LONGEST_MARKUP:
            raise ValueError("no answer can have this form")
        calls = [(x, _SAMPLE) for x in NAMES[: 1 if form.between is None else 2]]
        text = form.opening + NAME + self._written(calls)[1]
        text = text.replace(NAME, NAMES[0]).replace(ID, "a").replace(INDEX, "0")
        anything = {"additionalProperties": True}
        found = parsing.calls(form, dict.fromkeys(NAMES, anything), text)
        if [(name, json.loads(x)) for name, x in found] != calls:
            raise ValueError("the template's calls don't read back")
