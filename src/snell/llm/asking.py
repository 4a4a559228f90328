"""From a prompt and its options to an answer that is yet to be computed.

Nothing here needs the weights, so whatever is wrong can be refused before they are loaded.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from snell import ArgumentError, ModelError
from snell.llm import room, thoughts
from snell.llm.constraints.sampler import ConstrainedSampler
from snell.llm.engine import Text
from snell.llm.generation import Answer, Reply
from snell.llm.probes import SWITCHES
from snell.llm.sources.source import Source
from snell.llm.text.chat_template import Message
from snell.llm.thoughts import ThoughtReader
from snell.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from snell.llm.constraints.grammars import Grammar


class Options(TypedDict, total=False):
    """Of an answer. One that is absent or None is the model's own."""

    max_tokens: int | None
    temperature: float | None  # zero is greedy
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | list[str] | tuple[str, ...] | None
    seed: int | None
    think: bool | None  # whether a reasoning model thinks before it answers
    ignore_settings: Sequence[str] | None  # names of the model's own settings
    # The answer is held to one of these. A path names a file that has the text.
    json_schema: Mapping[str, Any] | str | os.PathLike[str] | None
    regex: str | None
    grammar: str | os.PathLike[str] | None  # in GBNF or Lark


CONSTRAINTS = "json_schema", "regex", "grammar"


def sampler_for(source: Source, options: Options) -> ConstrainedSampler:
    for name in options.keys() - Options.__optional_keys__:
        raise ArgumentError(
            f"there is no option {name!r}, only {', '.join(Options.__annotations__)}"
        )
    asked: dict[str, Any] = {name: x for name, x in options.items() if name not in CONSTRAINTS}
    max_tokens, think = asked.pop("max_tokens", None), asked.pop("think", None)
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 0):
        raise ArgumentError(f"max_tokens must be a whole number from zero, not {max_tokens!r}")
    if not isinstance(think, bool | None):
        raise ArgumentError(f"think must be True or False, not {think!r:.80}")
    seed, ignored = asked.pop("seed", None), asked.pop("ignore_settings", None)
    defaults = source.defaults.without(ignored) if ignored else source.defaults
    return ConstrainedSampler(defaults.sampling(**asked), seed)


def grammar_for(
    source: Source, options: Options, reader: ThoughtReader | None = None
) -> "Grammar | None":
    given: Mapping[str, Any] = options
    asked = [name for name in CONSTRAINTS if given.get(name) is not None]
    if not asked:
        return None
    if len(asked) > 1:
        raise ArgumentError(f"{asked[0]} and {asked[1]} each ask for a format: give only one")
    from snell.llm.constraints import options as constraints  # only now is llguidance imported

    return constraints.grammar(source, asked[0], given[asked[0]], reader)


def said(source: Source, role: str, content: str, what: str) -> Message:
    room.require_short(source.tokenizer, content, source.context, what)
    return {"role": role, "content": content}


def opening(source: Source, system: str | None, advice: str = "") -> list[Message]:
    """What comes before a chat's first turn. It raises unless the template takes it."""
    tokenizer, greeting = source.tokenizer, {"role": "user", "content": "?"}
    plain = tokenizer.render([greeting], advice)
    if system is None:
        return []
    message = said(source, "system", system, "the system prompt")
    text = tokenizer.render([message, greeting])
    marked = {"role": "system", "content": f"{system}!"}
    if text == plain == tokenizer.render([marked, greeting]):
        raise ModelError(
            f"the chat template of {tokenizer.model} leaves a system prompt out, "
            "so put its words into a message"
        )
    tokens = len(tokenizer.encode_rendered(text))
    room.require_room(tokens, source.context, what="the system prompt, in its template,")
    return [message]


def chat_tokens(
    tokenizer: Tokenizer, messages: Sequence[Message], think: bool | None, advice: str = ""
) -> list[int]:
    if think is None:
        return tokenizer.encode_chat(messages, advice)
    text = tokenizer.render(messages, advice, variables=dict.fromkeys(SWITCHES, think))
    return tokenizer.encode_rendered(text if think else thoughts.switched_off(tokenizer, text))


def reply_to_prompt(
    source: Source, prompt: str, raw: bool, system: str | None, options: Options
) -> Reply:
    tokenizer, sampler, think = source.tokenizer, sampler_for(source, options), options.get("think")
    if raw and (system is not None or think is not None):
        what = "think" if system is None else "a system prompt"
        raise ArgumentError(f"{what} needs the chat template, which raw skips")
    message = said(source, "user", prompt, "the prompt")
    if raw or (tokenizer.template is None and system is None):
        text = Text(tokenizer.encode(prompt, raw=True), sampler, shares=False)
        return reply(source, text, options, is_chat=False)
    messages = [message] if system is None else [*opening(source, system), message]
    tokens = chat_tokens(tokenizer, messages, think, "; --raw does without one")
    return reply(source, Text(tokens, sampler, shares=False), options, is_chat=True)


def reply(source: Source, text: Text, options: Options, is_chat: bool) -> Reply:
    max_tokens = options.get("max_tokens")
    room.require_room(len(source.vetted(text.tokens)), source.context, max_tokens)
    decoder = source.tokenizer.decoder(continues=not is_chat)
    reader = thoughts.reader(source.tokenizer, text.tokens) if is_chat else None
    decoder.spell(source.tokenizer.tokens_within(reader.markup) if reader else ())
    grammar = grammar_for(source, options, reader)
    if grammar:
        assert isinstance(text.sampler, ConstrainedSampler)
        text.sampler.grammar = grammar
    answer = Answer(text, decoder, source.defaults.stop_tokens, max_tokens, source.context)
    return Reply(answer, reader, grammar)
