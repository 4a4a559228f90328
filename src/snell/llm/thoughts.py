"""Parts the thought that a reasoning model starts with from its answer, as the text comes.

A model thinks if its chat template mentions a pair of tags. A thought opens only at the start of an
answer, or at the end of the prompt, so an answer may quote the tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from snell.llm.text.authorship import own
from snell.llm.tokenizer import Tokenizer

PROMPT_TAIL = 64  # tokens, which hold a tag and the white space after it even if each is a byte
SWITCHES = "enable_thinking", "thinking"  # the variables by which templates turn thinking on or off


class Tags(NamedTuple):
    opening: str
    closing: str


_KNOWN = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<thought>", "</thought>"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    Tags("◁think▷", "◁/think▷"),
)


class Place(Enum):
    BEFORE = auto()  # a thought may still open
    INSIDE = auto()
    AFTER = auto()


class Parts(NamedTuple):
    thought: str = ""
    words: str = ""


def tags_of(tokenizer: Tokenizer) -> Tags | None:
    """None for a model that doesn't think."""
    template = str(tokenizer.template)
    return next((x for x in _KNOWN if x.opening in template or x.closing in template), None)


def switched_off(tokenizer: Tokenizer, prompt: str) -> str:
    """A prompt that was rendered with the switches off. If none of them worked, it gets an empty
    thought, so that the model goes straight to its answer."""
    if (tags := tags_of(tokenizer)) is None:
        return prompt
    ending = prompt.rstrip()
    if ending.endswith(tags.opening):
        return prompt + own(f"\n{tags.closing}\n\n")
    if ending.endswith(tags.closing) or "enable_thinking" in str(tokenizer.template):
        return prompt
    return prompt + own(f"{tags.opening}\n\n{tags.closing}\n\n")


@dataclass
class ThoughtReader:
    """It drops the tags and the white space next to them.

    It reads text, so where a tag is a special token, the decoder has to spell that out.
    """

    tags: Tags
    place: Place = Place.BEFORE
    follows_tag: bool = False  # with nothing but white space since
    was_skipped: bool = False  # the prompt has closed a thought, so the model shouldn't open one
    held: str = ""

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
        words, self.held = self.held, ""
        return words

    def _pass_tag(self, place: Place, rest: str) -> None:
        self.place, self.held, self.follows_tag = place, rest, True

    def _skip_space(self) -> None:
        if self.follows_tag:
            self.held = self.held.lstrip()
            self.follows_tag = not self.held


def before_tag(text: str, tag: str) -> str:
    """The text, less an end that may yet turn out to be white space and then the tag."""
    begun = next(tag[:n] for n in range(len(tag), -1, -1) if text.endswith(tag[:n]))
    return text.removesuffix(begun).rstrip()


def reader(tokenizer: Tokenizer, prompt: Sequence[int], begun: str = "") -> ThoughtReader | None:
    """For the answer to a chat's prompt, or None if the model doesn't think.

    If the prompt ends with the start of that answer, `begun` is this start.
    """
    if (tags := tags_of(tokenizer)) is None:
        return None
    tail = tokenizer.native.decode(list(prompt[-PROMPT_TAIL:]), skip_special_tokens=False).rstrip()
    if tail.endswith(tags.opening):
        return ThoughtReader(tags, Place.INSIDE, follows_tag=True)
    earlier = ThoughtReader(tags)
    earlier.take(begun)
    was_skipped = tail.endswith(tags.closing)
    return ThoughtReader(tags, earlier.place, earlier.follows_tag, was_skipped)
