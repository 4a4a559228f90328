"""The attention operators of `com.microsoft`. ONNX's own is a function of other operators."""

import math
from collections.abc import Sequence

from snell.ir.symbolic import Expr
from snell.onnx.sizes.questions import dims, fitted, size, spreadable
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import MICROSOFT, operator
from snell.onnx.tables.views import concatenate
from snell.tensor.tensor import Tensor, cat, stack, where

USUAL_FILTER = -10000.0  # what is added to the score of a key that a mask hides


def _heads(x: Tensor, count: int) -> Tensor:
    """From (batch, tokens, features) to (batch, heads, tokens, width)."""
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _merged(y: Tensor) -> Tensor:
    return y.transpose(1, 2).flatten(2)


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    k = fitted(k, [q._shape[0], *[None] * (k.ndim - 2), q._shape[-1]])
    return widely(q) @ widely(k).mT * (scale or 1 / math.sqrt(dims().fixed(q._shape[-1])))


def _visible(mask: Tensor, batch: Expr, keys: Expr) -> Tensor:
    """From any of its forms: the length of each sequence, its end and start, or a flag for each."""
    if mask.ndim > 1:
        mask = fitted(mask, [keys]) != 0
        return mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    at, ends = Tensor._iota(keys), mask.narrow(0, 0, batch)[:, None]
    has_starts = dims().at_most(2 * batch, mask._shape[0], usually=False)
    if has_starts:
        mask = fitted(mask, [2 * batch])
    starts = mask.narrow(0, batch, batch)[:, None] if has_starts else 0
    return ((at < ends) & (at >= starts))[:, None, None]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    unidirectional: int,
    mask_filter_value: float,
) -> Tensor:
    scores = _scores(q, k, scale)
    queries, keys = scores._shape[-2:]
    if bias is not None:
        scores = scores + spreadable(widely(bias), scores._shape)
    if mask is not None:
        if mask.ndim > 3:
            raise NotImplementedError("its mask has four dims")
        visible = spreadable(_visible(mask, q._shape[0], keys), scores._shape)
        scores = scores + where(visible, 0.0, mask_filter_value)
    if unidirectional:
        scores = scores.masked_fill(scores._offsets() > keys - queries, -math.inf)
    values = fitted(widely(v), [*scores._shape[:2], keys, None])
    return _merged(scores.softmax(-1) @ values).to(q.dtype)


def merged_attention(
    qkv: Tensor,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = USUAL_FILTER,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor, Tensor]:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("it has do_rotary or past_present_share_buffer")
    parts = qkv.split(list(qkv_hidden_sizes), -1) if qkv_hidden_sizes else qkv.chunk(3, -1)
    q, k, v = (_heads(x, num_heads) for x in parts)
    if past is not None:
        k, v = concatenate(past[0], k, axis=2), concatenate(past[1], v, axis=2)
    y = _attend(q, k, v, mask, bias, scale, unidirectional, mask_filter_value)
    return y, stack([k, v]) if k._shape == v._shape else k


@operator("Attention", MICROSOFT)
def _attention(
    x: Tensor,
    w: Tensor,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    **attributes: object,
) -> tuple[Tensor, Tensor]:
    qkv = fitted(x, w._shape[:1]) @ w
    return merged_attention(qkv if shift is None else qkv + shift, mask, past, bias, **attributes)  # type: ignore[arg-type]


@operator("MultiHeadAttention", MICROSOFT)
def _multi_head(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = USUAL_FILTER,
) -> tuple[Tensor, ...]:
    """With five dims, an operand holds those that follow it too."""
    given = [x for x in (query, key, value) if x is not None]
    parts = [
        y for x in given for y in ([z.flatten(2) for z in x.unbind(3)] if x.ndim == 5 else [x])
    ]
    start = 0
    for n, x in enumerate(parts):
        if x.ndim == 3:  # one that has its heads apart has its bias too
            own = x if shift is None else x + shift.narrow(0, start, x._shape[2])
            parts[n], start = _heads(own, num_heads), start + x.shape[2]
    q, k, v = parts
    if past_key is not None and past_value is not None:
        k, v = concatenate(past_key, k, axis=2), concatenate(past_value, v, axis=2)
    return _attend(q, k, v, mask, bias, scale, unidirectional, mask_filter_value), k, v


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int) -> Tensor:
    """Of (batch, heads, tokens, width). The tables may cover only the first features."""
    half = cos.shape[-1]
    c, s = (
        widely(y).gather_nd(y._advanced_places({0: positions})).unsqueeze(1) for y in (cos, sin)
    )
    turned, rest = widely(x[..., : 2 * half]), x[..., 2 * half :]
    a, b = turned.unflatten(-1, (half, 2)).unbind(-1) if is_interleaved else turned.chunk(2, -1)
    pair = a * c - b * s, b * c + a * s
    y = (stack(pair, -1).flatten(-2) if is_interleaved else cat(pair, -1)).to(x.dtype)
    return cat([y, rest], -1) if rest.shape[-1] else y


@operator("RotaryEmbedding", MICROSOFT)
def _rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """One position stands for that of the first token."""
    half = rotary_embedding_dim // 2 or cos.shape[-1]
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[-1] // (2 * half))
    batch, _, tokens, _ = heads._shape
    if positions.ndim < 2:
        positions = (positions.reshape(()) + Tensor._iota(tokens))[None]
    y = _rotated(
        heads, spreadable(positions, (batch, tokens)), cos[:, :half], sin[:, :half], interleaved
    )
    return y if x.ndim == 4 else _merged(y)


def _appended(past: Tensor | None, new: Tensor, at: Tensor, total: Expr) -> Tensor:
    """The cache, as long as it was or as the total, with each sequence's new tokens at these
    positions. What follows them is zero."""
    if past is None:
        return new
    past = fitted(past, [*new._shape[:2], None, new._shape[3]])
    length = total if dims().at_most(past._shape[2], total, usually=True) else past._shape[2]
    shape = (*new._shape[:2], length, new._shape[3])
    first = Tensor._along(at[:, 0], shape, 0)
    offset = Tensor._positions(shape, 2) - first
    places = [Tensor._positions(shape, n) for n in range(len(shape))]
    places[2] = offset.clamp(0, new._shape[2] - 1)
    recent = new.gather_nd(places)
    return where(offset < 0, past._placed(2, 0, length), recent.where(offset < new._shape[2], 0))


@operator("GroupQueryAttention", MICROSOFT)
def _grouped(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> tuple[Tensor, ...]:
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = _heads(query, sum(counts)).split(counts, 1)
    else:
        own = (fitted(x, [*query._shape[:2], None]) for x in (query, key, value))
        q, k, v = map(_heads, own, counts)
    batch, _, tokens, _ = q._shape
    # A first prompt may be padded, and so end before its tokens do.
    lengths = fitted(last_places.flatten(), [batch]).long()[:, None] + 1
    at = (lengths - tokens).maximum(0) + Tensor._iota(tokens)
    if do_rotary and cos is not None and sin is not None:
        positions = at if position_ids is None else spreadable(position_ids, at._shape)
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    total = size(total_length)
    k, v = _appended(past_key, k, at, total), _appended(past_value, v, at, total)
    scores = _scores(q.unflatten(1, (kv_num_heads, -1)), k.unsqueeze(2), scale)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if bias is not None:
        bias = widely(bias)._placed(3, 0, k._shape[2]).expand(batch, num_heads, tokens, -1)
        scores = scores + bias.unflatten(1, (kv_num_heads, -1))
    distance = at[:, None, None, :, None] - Tensor._iota(k._shape[2])
    visible = (
        (distance >= 0) & (distance < local_window_size)
        if local_window_size >= 0
        else distance >= 0
    )
    scores = scores.where(visible, -math.inf)
    values = fitted(widely(v), [k._shape[2], None]).unsqueeze(2)
    y = scores.softmax(-1) @ values
    if sinks is not None or smooth_softmax == 1:  # one more score, whose value is zero
        sink = 0 if sinks is None else widely(sinks).reshape(kv_num_heads, -1, 1, 1)
        y = y * (scores.logsumexp(-1, True) - sink).sigmoid()
    return _merged(y.flatten(1, 2)).to(query.dtype), k, v
