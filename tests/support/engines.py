"""Texts that grow in a language model's engine."""

from snell.llm import loading
from snell.llm.decoding.settings import Sampling
from snell.llm.drafting.costs import COUNTS, StepCosts
from snell.llm.drafting.policy import Drafting
from snell.llm.engine import Text
from snell.llm.sampling import Sampler
from support import tiny_llama

FREE = StepCosts(COUNTS, (1.0,) * len(COUNTS), 0)  # further tokens in a step cost nothing


def engine_of(folder, device="reference", context=512, cache_tokens=1024, batch=4, quant="auto"):
    source = loading.find(str(folder), quant, context, None, device).shared(cache_tokens, batch)
    return loading.compiled(source, 0, None)._engine


def text(tokens, temperature=0, seed=None):
    return Text(list(tokens), Sampler(Sampling(temperature=temperature), seed), shares=True)


def grow(engine, texts, count):
    """Each by so many tokens. Gives every step."""
    ends, steps = {x: len(x.tokens) + count for x in texts}, []
    while waiting := [x for x in texts if len(x.tokens) < ends[x]]:
        steps.append(engine.step(waiting))
        assert steps[-1].results or steps[-1].read or steps[-1].drafted
        for own in (x for x in waiting if len(x.tokens) == ends[x]):
            engine.finish(own)
    engine.step([])
    assert engine.pages.available == engine.pages.count
    return steps


def require_greedy(folder, texts, count, slack=1e-4):
    for own in texts:
        scores = tiny_llama.logits(folder, own.tokens)[-count - 1 : -1]
        assert (scores.max(-1) - scores[range(count), own.tokens[-count:]]).max() <= slack


class Prophet:
    """It drafts the tokens of a script, by their places."""

    def __init__(self, script, tokens):
        self.script, self.tokens = script, tokens

    def chances(self, most):
        return [1.0] * min(most, 5)

    def token_seconds(self):
        return 0

    def draft(self, count):
        return self.script[len(self.tokens) :][:count]

    def close(self):
        pass


def drafting_from(script):
    return Drafting(lambda own: Prophet(script, own.tokens), FREE)


def totals(steps):
    return sum(x.drafted for x in steps), sum(x.accepted for x in steps)
