"""The grammar of a section of calls: each names a real tool, and fits that tool's schema."""

from collections.abc import Mapping, Sequence

from snell.llm.constraints.rules import json_rule, pattern
from snell.llm.constraints.schemas import Schema
from snell.serve.calls.arguments import KeyedRules, markup_rule
from snell.serve.calls.forms import NAME, CallForm

SECTION = "section"  # the name of its first rule


def section_rules(
    forms: Sequence[CallForm], schemas: Mapping[str, Schema], strict: set[str], several: bool
) -> str:
    """The forms spell their arguments alike. `strict` names the tools that are so."""
    rules = []
    if keyed := forms[0].keyed:
        writer = KeyedRules(keyed)
        arguments = [writer.arguments(x, name in strict) for name, x in schemas.items()]
        rules += writer.rules
    else:
        arguments = [json_rule(x, name in strict, True) for name, x in schemas.items()]
    rules += [f"tool_{n}: {x}" for n, x in enumerate(arguments)]
    sections = []
    for number, form in enumerate(forms):
        call = f"call_{number}"
        heads = (markup_rule(NAME + form.after_name, name) for name in schemas)
        rules.append(f"{call}: " + " | ".join(f"{x} tool_{n}" for n, x in enumerate(heads)))
        more = f"({markup_rule(form.between)} {call})*" if several and form.between else ""
        sections.append(f"{markup_rule(form.opening)} {call} {more} {markup_rule(form.closing)}")
    space = pattern(r"[ \n]{1,2}")
    return "\n".join([f"{SECTION}: {space}? ({' | '.join(sections)})", *rules])
