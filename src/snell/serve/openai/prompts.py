"""From a request to the answers that it asks for, with their tokens, samplers and grammars."""

import json
from collections.abc import Sequence
from copy import copy
from typing import Any

from snell import ModelError
from snell.llm.engine import Text
from snell.llm.generation import Answer
from snell.llm.sampling import Sampling
from snell.llm.source import Source
from snell.llm.tokenizer import Message, require_text
from snell.serve import tools
from snell.serve.batcher import Batcher
from snell.serve.choice import Choice, SteeredSampler, Steering
from snell.serve.grammars import Grammar, json_rule, literal
from snell.serve.openai import requests
from snell.serve.replies import RefusedError, invalid
from snell.serve.tools import CLOSING, OPENING, CallReader


def for_completion(
    model: Batcher, body: requests.Completion, prompts: Sequence[str | list[int]]
) -> list[Choice]:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "best_of isn't supported, unless it equals n")
    if body.echo and body.logprobs is not None:
        raise invalid("echo", "the logprobs of a prompt aren't supported: leave out echo")
    texts = [_tokens(model.source, x, "prompt", special=True) for x in prompts]
    grammar = _format(model, body.response_format)
    texts = [x for x in texts for _ in range(body.n)]
    return _choices(model, body, texts, body.max_tokens, body.logprobs, grammar, None)


def for_chat(model: Batcher, body: requests.Chat) -> list[Choice]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    source, callable_tools = model.source, _callable(body)
    must_call = body.tool_choice not in ("auto", "none")
    text = _rendered(source, body) + OPENING * must_call
    tokens = _tokens(source, text, "messages", special=False)
    grammar, reader = _format(model, body.response_format, bool(callable_tools)), None
    if callable_tools:
        calls = model.vocabulary.grammar(tools.call_rules(callable_tools), "tools")
        ids = {source.tokenizer.native.token_to_id(x): x for x in (OPENING, CLOSING)}
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        marks = {token: x for token, x in ids.items() if token is not None}
        reader = CallReader(calls, marks, must_call, several)
        grammar = calls if must_call else grammar
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    top = (body.top_logprobs or 0) if body.logprobs else None
    return _choices(model, body, [tokens] * body.n, most, top, grammar, reader)


def _callable(body: requests.Chat) -> list[tools.Tool]:
    found: list[tools.Tool] = [x.function.model_dump(exclude_none=True) for x in body.tools]
    if isinstance(body.tool_choice, requests.Tool):
        found = [x for x in found if x["name"] == body.tool_choice.function.name]
    if not found and body.tool_choice not in ("auto", "none"):
        raise invalid("tool_choice", "tool_choice asks for a call, and tools has no such tool")
    return [] if body.tool_choice == "none" else found


def _rendered(source: Source, body: requests.Chat) -> str:
    messages = [_message(x) for x in body.messages]
    listed = [x.function.model_dump(exclude_none=True, exclude={"strict"}) for x in body.tools]
    listed = [] if body.tool_choice == "none" else listed
    has_calls = any("tool_calls" in x or x["role"] == "tool" for x in messages)
    try:
        if not (listed or has_calls):
            return source.tokenizer.render(messages)
        if tools.knows_calls(source.tokenizer):
            wrapped = [{"type": "function", "function": x} for x in listed]
            return source.tokenizer.render(messages, tools=wrapped or None)
        return source.tokenizer.render(tools.in_words(messages, listed))
    except ModelError as error:
        raise invalid("messages", str(error)) from None


def _message(message: requests.Message) -> Message:
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid("messages", f"a message of the role {message.role} needs content")
    found = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    found["content"] = "\n".join(x.text for x in content) if isinstance(content, list) else content
    found["content"] = found["content"] or ""
    for call in message.tool_calls:  # templates take the arguments as an object
        function = {"name": call.function.name, "arguments": _parsed(call.function.arguments)}
        found.setdefault("tool_calls", []).append(call.model_dump() | {"function": function})
    return found


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise invalid("messages", f"a tool call's arguments aren't JSON: {error}") from None


def _tokens(source: Source, prompt: str | list[int], param: str, special: bool) -> list[int]:
    def too_long(count: object) -> RefusedError:
        message = f"the prompt has {count} tokens, and the context holds {source.context}"
        return RefusedError(400, message, "context_length_exceeded", param)

    if isinstance(prompt, str):
        if len(prompt) > source.context * source.tokenizer.longest_token:
            raise too_long(f"over {source.context}")
        prompt = source.tokenizer.tokens(require_text(prompt, "the prompt"), special)
    if len(prompt) > source.context:
        raise too_long(len(prompt))
    if not prompt:
        raise invalid(param, "the prompt has no tokens")
    _require_tokens(source, prompt, param)
    return prompt


def _require_tokens(source: Source, tokens: Sequence[int], param: str) -> None:
    if (last := max(tokens, default=0)) >= source.vocabulary:
        raise invalid(param, f"{param} has the token {last}, and the model has {source.vocabulary}")


def _format(
    model: Batcher, wanted: requests.ResponseFormat, or_a_call: bool = False
) -> Grammar | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise invalid("response_format", "json_schema and its type go together, in response_format")
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
    start = "start: answer" + f" | {literal(OPENING)}" * or_a_call
    return model.vocabulary.grammar(
        f"{start}\nanswer: {json_rule(schema, True)}", "response_format"
    )


def _sampling(source: Source, body: requests.Generating) -> Sampling:
    """What isn't asked for is the model's own. One that doesn't sample has the API's default."""
    asked = body.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty", "stop"})
    if body.temperature is None and not source.defaults.own.temperature:
        asked["temperature"] = 1
    return source.defaults.sampling(top_k=body.top_k and max(body.top_k, 0), **asked)


def _choices(
    model: Batcher,
    body: requests.Generating,
    prompts: Sequence[list[int]],
    max_tokens: int | None,
    top_logprobs: int | None,
    grammar: Grammar | None,
    reader: CallReader | None,
) -> list[Choice]:
    source, bias = model.source, {int(token): x for token, x in body.logit_bias.items()}
    _require_tokens(source, list(bias), "logit_bias")
    if top_logprobs is not None:
        _ = model.vocabulary  # here, where its making holds nobody else up
    steering = Steering(bias, body.frequency_penalty, body.presence_penalty, top_logprobs)
    settings, choices = _sampling(source, body), []
    ends = frozenset[int]() if body.ignore_eos else source.defaults.stop_tokens
    for index, prompt in enumerate(prompts):
        seed = None if body.seed is None else body.seed % 2**64 + (index % body.n << 64)
        sampler = SteeredSampler(settings, seed, steering)
        sampler.grammar = grammar and grammar.copy()
        decoder = source.tokenizer.decoder(continues=isinstance(body, requests.Completion))
        text = Text(list(prompt), sampler, shares=True)
        answer = Answer(text, decoder, ends, max_tokens, source.context)
        choices.append(Choice(index, answer, sampler, copy(reader)))
    return choices
