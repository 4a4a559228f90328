"""From a request to the answers that it asks for, with their tokens, samplers and grammars."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import product

from snell import ArgumentError
from snell.llm import room, thoughts
from snell.llm.engine import Text
from snell.llm.generation import Answer
from snell.llm.sources.source import Source
from snell.llm.tokenizer import require_text
from snell.serve.batcher import Batcher
from snell.serve.choice import Choice, SteeredSampler, Steering
from snell.serve.openai import constraints, requests, settings
from snell.serve.openai.constraints import Constraints
from snell.serve.openai.conversations import Conversation
from snell.serve.reading import Reader
from snell.serve.replies import RefusedError, invalid

COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass
class _Plan:
    """What all the answers to a request have in common."""

    max_tokens: int | None
    top_logprobs: int | None
    continues: bool  # the prompt's text, so that a space at its start is kept
    constraints: Constraints


def for_completion(
    model: Batcher, body: requests.Completion, prompts: Sequence[str | list[int]], client: str = ""
) -> list[Choice]:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "best_of isn't supported, unless it equals n")
    if body.echo and body.logprobs is not None:
        raise invalid("echo", "the logprobs of a prompt aren't supported: leave out echo")
    encode = partial(model.source.tokenizer.tokens, special=body.add_special_tokens)
    texts = [_tokens(model.source, x, "prompt", encode) for x in prompts]
    most = _first(body.n_predict, body.max_tokens, COMPLETION_TOKENS)
    plan = _Plan(most, body.logprobs, True, constraints.for_completion(model, body))
    return _choices(model, body, texts, plan, client)


def for_chat(model: Batcher, body: requests.Chat, client: str = "") -> list[Choice]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    source, tokenizer = model.source, model.source.tokenizer
    conversation = Conversation(tokenizer, body)
    tokens = _tokens(source, conversation.prompt(), "messages", tokenizer.encode_rendered)
    most = _first(body.n_predict, body.max_completion_tokens, body.max_tokens)
    top = (body.top_logprobs or 0) if body.logprobs else None
    reader = thoughts.reader(tokenizer, tokens, conversation.begun)
    held_to = constraints.for_chat(model, body, reader, conversation.begun)
    return _choices(
        model, body, [tokens], _Plan(most, top, conversation.continues, held_to), client
    )


def _first(*counts: int | None) -> int | None:
    return next((x for x in counts if x is not None), None)


def _tokens(
    source: Source, prompt: str | list[int], param: str, encode: Callable[[str], list[int]]
) -> list[int]:
    if isinstance(prompt, str):
        require_text(prompt, "the prompt")
        with _fitting(param):
            room.require_short(source.tokenizer, prompt, source.context)
        prompt = encode(prompt)
    return _checked(source, prompt, param)


def _checked(source: Source, tokens: list[int], param: str) -> list[int]:
    if not tokens:
        raise invalid(param, "the prompt has no tokens")
    with _fitting(param):
        room.require_room(len(tokens), source.context)
    _require_tokens(source, tokens, param)
    return tokens


@contextmanager
def _fitting(param: str) -> Iterator[None]:
    """Clients know a prompt that is too long by this code."""
    try:
        yield
    except ArgumentError as error:
        raise RefusedError(400, str(error), "context_length_exceeded", param) from None


def _require_tokens(source: Source, tokens: Collection[int], param: str) -> None:
    if (last := max(tokens, default=0)) >= source.vocabulary:
        raise invalid(param, f"{param} has the token {last}, and the model has {source.vocabulary}")


def _scope(body: requests.Generating, client: str) -> bytes:
    """Within which pages are shared, since a page that is found tells that it was sent before."""
    names = client, body.user, body.safety_identifier, body.prompt_cache_key, body.cache_salt
    return hashlib.sha256(json.dumps(names).encode()).digest()


def _spelled(model: Batcher, body: requests.Generating, plan: _Plan) -> Collection[str]:
    """The special tokens that a decoder must write out."""
    if not body.skip_special_tokens:
        added = model.source.tokenizer.native.get_added_tokens_decoder()
        return [x.content for x in added.values()]
    grammar, reader, calls = plan.constraints
    if grammar or calls:
        return model.vocabulary.tags
    return model.source.tokenizer.tokens_within(reader.markup) if reader else ()


def _choices(
    model: Batcher,
    body: requests.Generating,
    prompts: Sequence[list[int]],
    plan: _Plan,
    client: str,
) -> list[Choice]:
    source = model.source
    steering = Steering(settings.bias(body), plan.top_logprobs)
    _require_tokens(source, steering.bias, "logit_bias")
    _require_tokens(source, body.stop_token_ids, "stop_token_ids")
    if plan.top_logprobs is not None:
        _ = model.vocabulary  # here, where its making holds nobody else up
    sampling, scope = settings.sampling(source.defaults, body), _scope(body, client)
    ends = frozenset(body.stop_token_ids).union(
        () if body.ignore_eos else source.defaults.stop_tokens
    )
    max_tokens = source.context if plan.max_tokens == -1 else plan.max_tokens
    spelled, choices = _spelled(model, body, plan), list[Choice]()
    grammar, thought_reader, call_reader = plan.constraints
    for prompt, number in product(prompts, range(body.n)):
        sampler = SteeredSampler(sampling, settings.seed(body, number), steering)
        sampler.grammar = grammar and grammar.copy()
        decoder = source.tokenizer.decoder(plan.continues)
        decoder.spell(spelled)
        text = Text(list(prompt), sampler, shares=body.cache_prompt, scope=scope)
        answer = Answer(text, decoder, ends, max_tokens, source.context, stop=())
        reader = Reader(sampling.stop, copy(thought_reader), copy(call_reader))
        choices.append(Choice(len(choices), answer, sampler, decoder, reader))
    return choices
