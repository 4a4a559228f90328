"""From a prompt and its options to an answer that is yet to be computed.

Nothing here needs the weights, so whatever is wrong can be refused before they are loaded.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

from snell import ArgumentError, ModelError
from snell.llm import room, thoughts
from snell.llm.engine import Text
from snell.llm.generation import Answer, Reply
from snell.llm.sampling import Sampler
from snell.llm.sources.source import Source
from snell.llm.text.chat_template import Message
from snell.llm.tokenizer import Tokenizer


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


def sampler_for(source: Source, options: Options) -> Sampler:
    for name in options.keys() - Options.__optional_keys__:
        raise ArgumentError(
            f"there is no option {name!r}, only {', '.join(Options.__annotations__)}"
        )
    asked: dict[str, Any] = dict(options)
    max_tokens, think = asked.pop("max_tokens", None), asked.pop("think", None)
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 0):
        raise ArgumentError(f"max_tokens must be a whole number from zero, not {max_tokens!r}")
    if not isinstance(think, bool | None):
        raise ArgumentError(f"think must be True or False, not {think!r:.80}")
    seed, ignored = asked.pop("seed", None), asked.pop("ignore_settings", None)
    defaults = source.defaults.without(ignored) if ignored else source.defaults
    return Sampler(defaults.sampling(**asked), seed)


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
    text = tokenizer.render(messages, advice, variables=dict.fromkeys(thoughts.SWITCHES, think))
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
        return reply(source, text, options.get("max_tokens"), is_chat=False)
    messages = [message] if system is None else [*opening(source, system), message]
    tokens = chat_tokens(tokenizer, messages, think, "; --raw does without one")
    return reply(
        source, Text(tokens, sampler, shares=False), options.get("max_tokens"), is_chat=True
    )


def reply(source: Source, text: Text, max_tokens: int | None, is_chat: bool) -> Reply:
    room.require_room(len(source.vetted(text.tokens)), source.context, max_tokens)
    decoder = source.tokenizer.decoder(continues=not is_chat)
    reader = thoughts.reader(source.tokenizer, text.tokens) if is_chat else None
    decoder.spell(reader.tags if reader else ())
    answer = Answer(text, decoder, source.defaults.stop_tokens, max_tokens, source.context)
    return Reply(answer, reader)
