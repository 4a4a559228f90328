"""All that the server has to know of a model's tools: how they are listed, called and answered."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from snell.llm import probes
from snell.llm.memo import remembered
from snell.llm.probes import Probe
from snell.llm.thought_forms import HARMONY, thought_form
from snell.llm.tokenizer import Tokenizer
from snell.serve.calls import deriving
from snell.serve.calls.forms import CallForm, Keyed, Marks
from snell.serve.calls.history import Style
from snell.serve.calls.notations import PYTHON
from snell.serve.calls.values import KINDS


class Listing(Enum):
    """How a template is given the tools."""

    VARIABLE = auto()  # as `tools`
    FIELD = auto()  # as JSON text, in the `tools` of the system message
    WORDS = auto()  # it takes none, so the server describes them in the system prompt


@dataclass(frozen=True)
class Dialect:
    forms: tuple[CallForm, ...]  # the first is the one that is written, and all are read
    listing: Listing = Listing.WORDS
    style: Style | None = None  # in which the template takes earlier calls, if it writes them
    takes_results: bool = False

    @property
    def is_native(self) -> bool:
        return self.listing is not Listing.WORDS or self.style is not None

    @property
    def markup(self) -> list[str]:
        return [x for form in self.forms for x in form.markup]


def _listed(opening: str, closing: str) -> CallForm:
    return CallForm(opening + '[{"name": "', '", "arguments": ', "}]" + closing, '}, {"name": "')


HERMES = CallForm('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
_KEYWORDS = Keyed("", ", ", dict.fromkeys(KINDS, Marks("=", "")), PYTHON, has_bare_strings=False)
_PYTHON = CallForm("<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "), ", _KEYWORDS)
# For templates that list tools and write no calls, by a tag in the template or the vocabulary.
_UNWRITTEN = {
    "<|tool_call_start|>": _PYTHON,
    "<|/tool|>": _listed("<|tool_call|>", "<|/tool_call|>"),
    "<|tool_call|>": _listed("<|tool_call|>", ""),
}
# A harmony template puts the recipient before the channel. Its models mostly put it after.
_HARMONY = tuple(
    CallForm(opening, f"{channel}{kind}<|message|>", "")
    for opening, channel in (
        ("<|channel|>commentary to=functions.", ""),
        ("<|channel|>analysis to=functions.", ""),
        ("to=functions.", "<|channel|>commentary"),
    )
    for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
)


@remembered
def with_tools(tokenizer: Tokenizer) -> Dialect:
    return _dialect(Probe(tokenizer, with_tools=True))


@remembered
def without_tools(tokenizer: Tokenizer) -> Dialect:
    """For earlier calls in a chat that now offers no tools, which may have another template."""
    if "tool_use" not in tokenizer.templates.sources:
        return with_tools(tokenizer)
    return replace(_dialect(Probe(tokenizer)), forms=with_tools(tokenizer).forms)


def _dialect(probe: Probe) -> Dialect:
    listing, found = _listing(probe), deriving.derived(probe)
    if found is None:
        if listing is Listing.WORDS:
            return Dialect((HERMES,))
        form = next((x for tag, x in _UNWRITTEN.items() if tag in probe.known), None)
        if form is None and "<tool_call>" not in probe.known:
            return Dialect((HERMES,))  # the template's own advice would be for another form
        return Dialect((form or HERMES,), listing, None, _takes_results(probe, None))
    thought = thought_form(probe.tokenizer)
    others = _HARMONY if thought and thought.tags == HARMONY else ()
    if found.form.opening == '{"name": "':  # bare JSON, which may also name its type
        others = (replace(found.form, opening='{"type": "function", "name": "'),)
    forms = (found.form, *(x for x in others if x != found.form))
    return Dialect(forms, listing, found.style, _takes_results(probe, found.style))


def _listing(probe: Probe) -> Listing:
    question = {"role": "user", "content": probes.QUESTION}
    if probes.LISTED in (probe.whole([question]) or ""):
        return Listing.VARIABLE
    system = {"role": "system", "content": "", "tools": probes.LISTED}
    is_field = probes.LISTED in (probe.whole([system, question]) or "")
    return Listing.FIELD if is_field else Listing.WORDS


def _takes_results(probe: Probe, style: Style | None) -> bool:
    call = deriving.calling([(probes.NAMES[0], {})])
    result = deriving.result_of(call, probes.WORDS)
    said = style.presented([call, result]) if style else [{"content": "?"}, result]
    return probes.WORDS in (probe.answer(*said) or "")
