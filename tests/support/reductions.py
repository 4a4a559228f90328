"""Dependent reductions, written naively, in words that PyTorch and snell both understand.

Each takes the library, then queries (heads, i, d), keys (heads, j, d) and values (heads, j, e).
"""

import math

INF = math.inf
ONE_PASS = {}


def one_pass(function):
    ONE_PASS[function.__name__] = function
    return function


def scores(q, k):
    return q @ k.mT * 0.25


def offsets(lib, q, k):
    """How far each key is behind each query, with the last of each level."""
    rows, columns = q.shape[-2], k.shape[-2]
    return lib.arange(rows)[:, None] + (columns - rows) - lib.arange(columns)


def causal_scores(lib, q, k):
    return lib.where(offsets(lib, q, k) >= 0, scores(q, k), -INF)


@one_pass
def plain(lib, q, k, v):
    return scores(q, k).softmax(-1) @ v


@one_pass
def causal(lib, q, k, v):
    return causal_scores(lib, q, k).softmax(-1) @ v


@one_pass
def additive_mask(lib, q, k, v):
    return (scores(q, k) + lib.where(offsets(lib, q, k) < 0, -INF, 0.0)).softmax(-1) @ v


@one_pass
def sliding_window(lib, q, k, v):
    behind = offsets(lib, q, k)
    return scores(q, k).masked_fill((behind < 0) | (behind >= 70), -INF).softmax(-1) @ v


@one_pass
def band(lib, q, k, v):
    return lib.where(offsets(lib, q, k).abs() <= 20, scores(q, k), -INF).softmax(-1) @ v


@one_pass
def alibi(lib, q, k, v):
    slopes = (lib.arange(q.shape[0]) * -1.0 - 3).exp2()[:, None, None]
    return (causal_scores(lib, q, k) - slopes * offsets(lib, q, k)).softmax(-1) @ v


@one_pass
def soft_cap(lib, q, k, v):
    return ((scores(q, k) / 3).tanh() * 3).softmax(-1) @ v


@one_pass
def grouped_queries(lib, q, k, v):
    k, v = (x[:1].repeat_interleave(q.shape[0], 0) for x in (k, v))
    return causal(lib, q, k, v)


@one_pass
def by_hand(lib, q, k, v):
    x = q @ k.mT
    weights = ((x - x.amax(-1, keepdim=True)) / 4).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


@one_pass
def divided_last(lib, q, k, v):
    x = q @ k.mT
    weights = (x * 0.25 - x.amax(-1, keepdim=True) * 0.25).exp2()
    return weights @ v / weights.sum(-1, keepdim=True)


@one_pass
def transposed(lib, q, k, v):
    return lib.einsum("hji,hje->hie", (k @ q.mT / 4).softmax(1), v)


@one_pass
def heads_last(lib, q, k, v):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return lib.einsum("hij,jhe->ihe", (lib.einsum("ihd,jhd->hij", q, k) / 4).softmax(-1), v)


@one_pass
def base_two_with_a_margin(lib, q, k, v):
    x = scores(q, k)
    weights = 2 ** (x - (x.amax(-1, keepdim=True) + 1))
    return weights @ v / weights.sum(-1, keepdim=True)


@one_pass
def cast_to_bf16(lib, q, k, v):
    return scores(q, k).softmax(-1).bfloat16().float() @ v


@one_pass
def mask_after_softmax(lib, q, k, v):
    seen = offsets(lib, q, k) >= 60  # the first queries see nothing, and their softmax is NaN
    return lib.where(seen, lib.where(seen, scores(q, k), -INF).softmax(-1), 0.0) @ v


@one_pass
def dropout(lib, q, k, v):
    return (scores(q, k).softmax(-1) * (offsets(lib, q, k) % 5 != 0) / 0.8) @ v


@one_pass
def safe_softmax(lib, q, k, v):
    x = lib.where(offsets(lib, q, k) >= 60, scores(q, k), -INF)
    return lib.where((x == -INF).all(-1, keepdim=True), 0.0, x.softmax(-1)) @ v


@one_pass
def sink(lib, q, k, v):
    x, extra = causal_scores(lib, q, k), q[:, :1, :1]
    top = x.amax(-1, keepdim=True).maximum(extra)
    weights = (x - top).exp()
    return weights / (weights.sum(-1, keepdim=True) + (extra - top).exp()) @ v


@one_pass
def sink_as_a_column(lib, q, k, v):
    x = lib.cat([causal_scores(lib, q, k), q[:, :1, :1].expand(-1, q.shape[1], -1)], -1)
    return x.softmax(-1)[..., :-1] @ v


@one_pass
def clamped_maximum(lib, q, k, v):
    x = lib.where(offsets(lib, q, k) >= 60, scores(q, k), -INF)
    weights = (x - x.amax(-1, keepdim=True).clamp(min=-1e4)).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-9) @ v


@one_pass
def logsumexp(lib, q, k, v):
    return lib.where(offsets(lib, q, k) >= 60, scores(q, k), -INF).logsumexp(-1)


@one_pass
def through_logsumexp(lib, q, k, v):
    return (scores(q, k) - scores(q, k).logsumexp(-1, keepdim=True)).exp() @ v


@one_pass
def through_log_softmax(lib, q, k, v):
    return scores(q, k).log_softmax(-1).exp() @ v


@one_pass
def with_its_logsumexp(lib, q, k, v):
    x = scores(q, k)
    return x.softmax(-1) @ v + x.logsumexp(-1, keepdim=True)


@one_pass
def cross_entropy(lib, q, k, v):
    x = scores(q, k)
    return x.logsumexp(-1) - lib.where(offsets(lib, q, k) == 3, x, 0.0).sum(-1)


@one_pass
def expected_score(lib, q, k, v):
    x = scores(q, k)
    return (x.softmax(-1) * x).sum(-1)


@one_pass
def collision_probability(lib, q, k, v):
    x = scores(q, k)
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return (weights * weights).sum(-1) / weights.sum(-1) ** 2


@one_pass
def sum_of_squared_probabilities(lib, q, k, v):
    return (scores(q, k).softmax(-1) ** 2).sum(-1)


@one_pass
def soft_nearest_neighbour(lib, q, k, v):
    distances = ((q[:, :, None] - k[:, None]) ** 2).sum(-1)
    weights = (-(distances - distances.amin(-1, keepdim=True)) / 8).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


@one_pass
def scaled_norm(lib, q, k, v):
    x = scores(q, k)
    largest = x.abs().amax(-1, keepdim=True)
    return largest * ((x / largest) ** 2).sum(-1, keepdim=True).sqrt()


@one_pass
def cubic_norm(lib, q, k, v):
    x = scores(q, k).abs()
    return x.amax(-1) * ((x / x.amax(-1, keepdim=True)) ** 3).sum(-1) ** (1 / 3)


@one_pass
def two_softmaxes(lib, q, k, v):
    return plain(lib, q, k, v) - 0.5 * plain(lib, q.flip(-1), k, v)


@one_pass
def their_difference(lib, q, k, v):
    return (scores(q, k).softmax(-1) - 0.5 * scores(q.flip(-1), k).softmax(-1)) @ v


@one_pass
def causal_entropy(lib, q, k, v):
    p = causal_scores(lib, q, k).softmax(-1)
    return -p.xlogy(p).sum(-1)


@one_pass
def divergence(lib, q, k, v):
    x, y = scores(q, k), scores(q.flip(-1), k)
    return (x.softmax(-1) * (x.log_softmax(-1) - y.log_softmax(-1))).sum(-1)
