"""Parts the thought that a reasoning model starts with from its answer, as the text comes.

A thought opens only at the start of an answer, or at the end of the prompt, so an answer may quote
the tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from snell.llm.text.authorship import own
from snell.llm.thought_forms import Tags, thought_form
from snell.llm.tokenizer import Tokenizer

PROMPT_TAIL = 64  # tokens, which hold a tag and the white space after it even if each is a byte


class Place(Enum):
    BEFORE = auto()  # a thought may still open
    INSIDE = auto()
    AFTER = auto()


class Parts(NamedTuple):
    thought: str = ""
    words: str = ""


def switched_off(tokenizer: Tokenizer, prompt: str) -> str:
    """A prompt that was rendered with the switches off. If none of them worked, it gets an empty
    thought, so that the model goes straight to its answer."""
    if (form := thought_form(tokenizer)) is None:
        return prompt
    (opening, closing), gap, ending = form.tags, form.gap, prompt.rstrip()
    if ending.endswith(opening):
        return prompt + own(gap + closing + 2 * gap)
    if form.is_closed_by(prompt) or form.has_switch:
        return prompt
    return prompt + own(opening + 2 * gap + closing + 2 * gap)


@dataclass
class ThoughtReader:
    """It drops the tags, the white space next to them, and any `wrappers` of the words.

    It reads text, so where a tag is a special token, the decoder has to spell that out.
    """

    tags: Tags
    place: Place = Place.BEFORE
    follows_tag: bool = False  # with nothing but white space since
    was_skipped: bool = False  # the prompt has closed a thought, so the model shouldn't open one
    wrappers: tuple[str, ...] = ()
    held: str = ""

    @property
    def markup(self) -> tuple[str, ...]:
        return (*self.tags, *self.wrappers)

    @property
    def may_think(self) -> bool:
        return self.place is not Place.AFTER and not self.was_skipped

    def take(self, piece: str) -> Parts:
        """What is now certain."""
        self.held += piece
        if self.place is Place.BEFORE:
            self._read_opening()
        thought = self._read_thought() if self.place is Place.INSIDE else ""
        words = self._read_words() if self.place is Place.AFTER else ""
        return Parts(thought, words)

    def flush(self) -> Parts:
        """What was held back, at the end. A thought that was cut short is still a thought."""
        held, self.held = self.held, ""
        return Parts(thought=held.rstrip()) if self.place is Place.INSIDE else Parts(words=held)

    def _read_opening(self) -> None:
        start = self.held.lstrip()
        if start.startswith(self.tags.opening):
            self._pass_tag(Place.INSIDE, start.removeprefix(self.tags.opening))
        elif not self.tags.opening.startswith(start):
            self.place = Place.AFTER

    def _read_thought(self) -> str:
        self._skip_space()
        thought, closing, rest = self.held.partition(self.tags.closing)
        if closing:
            self._pass_tag(Place.AFTER, rest)
            return thought.rstrip()
        thought = before_tag(self.held, self.tags.closing)
        self.held = self.held[len(thought) :]
        return thought

    def _read_words(self) -> str:
        self._skip_space()
        words = ""
        while found := [x for x in self.wrappers if x in self.held]:
            before, _, self.held = self.held.partition(min(found, key=self.held.find))
            words += before
        certain = len(self.held) - max((_begun(self.held, x) for x in self.wrappers), default=0)
        words, self.held = words + self.held[:certain], self.held[certain:]
        return words

    def _pass_tag(self, place: Place, rest: str) -> None:
        self.place, self.held, self.follows_tag = place, rest, True

    def _skip_space(self) -> None:
        if self.follows_tag:
            self.held = self.held.lstrip()
            self.follows_tag = not self.held


def before_tag(text: str, tag: str) -> str:
    """The text, less an end that may yet turn out to be white space and then the tag."""
    return text[: len(text) - _begun(text, tag)].rstrip()


def _begun(text: str, tag: str) -> int:
    """How many of the tag's first characters the text ends with."""
    return next(n for n in range(len(tag), -1, -1) if text.endswith(tag[:n]))


def reader(tokenizer: Tokenizer, prompt: Sequence[int], begun: str = "") -> ThoughtReader | None:
    """For the answer to a chat's prompt, or None if the model doesn't think.

    If the prompt ends with the start of that answer, `begun` is this start.
    """
    if (form := thought_form(tokenizer)) is None:
        return None
    tags = form.tags
    tail = tokenizer.native.decode(list(prompt[-PROMPT_TAIL:]), skip_special_tokens=False).rstrip()
    if tail.endswith(tags.opening):
        return ThoughtReader(tags, Place.INSIDE, follows_tag=True, wrappers=form.wrappers)
    earlier = ThoughtReader(tags)
    earlier.take(begun)
    was_skipped = form.is_closed_by(tail)
    return ThoughtReader(tags, earlier.place, earlier.follows_tag, was_skipped, form.wrappers)
