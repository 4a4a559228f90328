"""Finds the tool calls in an answer. Once one opens, a grammar holds it to a tool's schema."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from snell.llm.constraints.grammars import Grammar
from snell.llm.constraints.schemas import Schema
from snell.llm.probes import TAG, atoms
from snell.serve.calls import parsing
from snell.serve.calls.forms import ID, INDEX, NAME, CallForm


@dataclass(frozen=True)
class Call:
    number: int  # within its answer
    id: str
    name: str
    arguments: str


class Triggers:
    """The texts that show that a call has opened. `others` is markup that must open none.

    A trigger with no tag, such as the start of some JSON, counts only before any words.
    """

    def __init__(
        self, forms: Sequence[CallForm], names: Sequence[str], others: Sequence[str]
    ) -> None:
        self.all = {x for form in forms for x in _triggers(form, names, others)}
        self.tagged = {x for x in self.all if TAG.search(x) or x.startswith("<")}
        self._starts = {start for x in self.tagged for start in accumulate(x)}
        self._longest = max(map(len, self.tagged), default=0)

    def may_open(self, text: str) -> bool:
        """Whether the text starts with one, or with more to come, may do so."""
        return any(x.startswith(text[: len(x)]) for x in self.all)

    def begun(self, text: str) -> int:
        """Where an unfinished one with a tag may start, or else the text's length."""
        places = range(max(len(text) - self._longest, 0), len(text))
        return next((n for n in places if text[n:] in self._starts), len(text))


def _triggers(form: CallForm, names: Sequence[str], others: Sequence[str]) -> list[str]:
    """The opening as far as a tag that tells it apart. With none, a tool's name follows."""
    fixed = _fixed(form.opening)
    for start in accumulate(atoms(fixed)):
        is_marked = TAG.search(start) or (start == fixed and start.startswith("<"))
        if is_marked and not any(x.startswith(start) for x in others):
            return [start]
    after = _fixed(form.after_name)
    after = after[: tag.end() if (tag := TAG.search(after)) else 1]
    openings = {fixed, fixed.replace(": ", ":").replace(", ", ",")}
    return [opening + name + after for opening in openings for name in names]


def _fixed(markup: str) -> str:
    """Up to its first placeholder."""
    return markup.partition(ID)[0].partition(INDEX)[0].partition(NAME)[0]


@dataclass
class CallReader:
    """Parts an answer into its words and its calls. `grammar` is that of one section."""

    forms: Sequence[CallForm]
    schemas: Mapping[str, Schema]
    triggers: Triggers
    grammar: Grammar
    must_call: bool  # the answer's own grammar then allows nothing else
    several: bool
    calls: int = 0  # so far
    held: str = ""
    is_open: bool = False
    has_words: bool = False  # since the answer began, or since its last call
    is_formatted: bool = False

    @property
    def is_done(self) -> bool:
        return bool(self.calls) and not self.several

    def take(self, piece: str, grammar: Grammar | None) -> tuple[str, list[Call], Grammar | None]:
        """The words that are now certain, any whole calls, and the next token's grammar."""
        self.held += piece
        words = ""
        if not self.is_open:
            words, grammar = self._read_words(grammar)
        if not (self.is_open and grammar and grammar.is_complete):
            return words, [], grammar
        calls = self._close()
        return words + self.release(), calls, None

    def release(self) -> str:
        """What is held, once no more of it will come. A call that was cut short is then words."""
        held, self.held = self.held, ""
        self.has_words |= bool(held.strip())
        return held

    def _read_words(self, grammar: Grammar | None) -> tuple[str, Grammar | None]:
        if self.calls and not self.has_words:
            self.held = self.held.lstrip()
        start = self.held.lstrip()
        if self.must_call and not self.calls:
            self.is_open = bool(start)
            return "", grammar
        may_open = not self.has_words and self.triggers.may_open(start)
        self.is_formatted |= grammar is not None and not may_open
        if self.is_formatted:  # its strings may quote anything
            return self.release(), grammar
        places = {self.held.rfind(x) for x in self.triggers.tagged if x in self.held}
        if may_open and any(map(start.startswith, self.triggers.all)):
            places.add(len(self.held) - len(start))
            may_open = False
        for place in sorted(places):
            if own := self.grammar.after(self.held[place:]):
                self.is_open = True
                return self._words_before(place), own
        return self._words_before(0 if may_open else self.triggers.begun(self.held)), grammar

    def _words_before(self, place: int) -> str:
        words, self.held = self.held[:place], self.held[place:]
        self.has_words |= bool(words.strip())
        return words

    def _close(self) -> list[Call]:
        """What can't be read, such as a number too large for JSON, stays held as words."""
        self.is_open = self.must_call = False
        for form in self.forms:
            with suppress(ValueError, RecursionError):
                found = parsing.calls(form, self.schemas, self.held)
                numbered = enumerate(found, start=self.calls)
                self.calls, self.held, self.has_words = self.calls + len(found), "", False
                return [Call(n, f"call_{uuid.uuid4().hex[:24]}", *x) for n, x in numbered]
        return []
