"""How a model marks its thought, and the words that follow it."""

from dataclasses import dataclass
from typing import NamedTuple

from snell.llm import probes
from snell.llm.memo import remembered
from snell.llm.probes import TAG, THOUGHT, WORDS, Probe
from snell.llm.tokenizer import Tokenizer


class Tags(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class ThoughtForm:
    tags: Tags
    wrappers: tuple[str, ...] = ()  # markup around the words, which is no part of them
    gap: str = ""  # the white space that goes with the tags
    has_switch: bool = False  # whether the template can turn thinking off
    closing_starts_turn: bool = False  # so that any prompt ends with it

    @property
    def markup(self) -> tuple[str, ...]:
        return (*self.tags, *self.wrappers)

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt ends with a whole thought, so that the answer needs none."""
        ending = "".join(self.tags) if self.closing_starts_turn else self.tags.closing
        return prompt.rstrip().endswith(ending)


# Many templates write no earlier thought, and mention its tags only to cut it out.
_USUAL = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<thought>", "</thought>"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    Tags("◁think▷", "◁/think▷"),
)
HARMONY = Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
# Its models also speak before a call, and name a format. Its templates show neither.
_HARMONY_WRAPPERS = (
    HARMONY.closing,
    "<|channel|>commentary<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
)


@remembered
def thought_form(tokenizer: Tokenizer) -> ThoughtForm | None:
    """None for a model that doesn't think."""
    template = str(tokenizer.template)
    usual = next((x for x in _USUAL if x.opening in template or x.closing in template), None)
    if not (usual or any(x in template for x in probes.THOUGHT_FIELDS)):
        return None
    probe = Probe(tokenizer)
    prompts = [probe.prompt(thinks) or "" for thinks in (True, False)]
    plain = probe.answer({"content": WORDS}) or ""
    start = probes.shared_start(*prompts, *filter(None, [plain]))
    before, words, after = plain.removeprefix(start).partition(WORDS)
    before = before.strip() if words else ""
    if (tags := usual or _derived(probe, start, before)) is None:
        return None
    around = before.rpartition(tags.closing)[2] if usual or tags.opening in before else before
    found = (x.strip() for x in (around.replace(tags.opening, ""), probe.before_end(after)))
    wrappers = tuple(x for x in found if TAG.search(x))
    wrappers += _HARMONY_WRAPPERS if tags == HARMONY else ()
    has_switch = "enable_thinking" in template or prompts[0] != prompts[1]
    starts_turn = not usual and prompts[0].rstrip().endswith(tags.closing)
    return ThoughtForm(tags, wrappers, "\n" if usual else "", has_switch, starts_turn)


def _derived(probe: Probe, start: str, before_words: str) -> Tags | None:
    """`start` is what comes before any answer. Some templates keep a thought only before a call."""
    thought = dict.fromkeys(probes.THOUGHT_FIELDS, THOUGHT)
    function = {"name": probes.NAMES[0], "arguments": {}}
    call = {"id": "zqcallid1", "type": "function", "function": function}
    for fields in ({"content": WORDS}, {"content": "", "tool_calls": [call]}):
        before, found, after = (probe.answer(fields | thought) or "").partition(THOUGHT)
        if not found or not TAG.search(after):
            continue
        opening = before.removeprefix(probes.shared_start(start, before)).strip()
        opening = opening or before.strip().rpartition("\n")[2]  # every prompt opens a thought
        between, words, _ = after.partition(WORDS)
        if words:
            closing = between.strip().removesuffix(before_words).strip() or between.strip()
        else:
            closing = TAG.findall(after)[0]
        return Tags(opening, closing) if opening and TAG.search(closing) else None
    return None
