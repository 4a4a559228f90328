"""Programs with loops and branches. Each runs on snell, and on PyTorch by way of Python's own."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import _pytree as pytree

CASES = {}


def _scan(step, init, xs=None, length=None, reverse=False):
    def each(function, *trees):
        return pytree.tree_map(lambda *x: None if x[0] is None else function(*x), *trees)

    count = length if xs is None else len(pytree.tree_leaves(xs)[0])
    carry, ys, order = init, [], -1 if reverse else 1
    for t in range(count)[::order]:
        carry, y = step(carry, each(lambda x, t=t: x[t], xs))
        ys.append(y)
    return carry, each(lambda *y: torch.stack(y), *ys[::order])


def _while_loop(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


PYTHON = SimpleNamespace(
    scan=_scan,
    while_loop=_while_loop,
    cond=lambda p, yes, no, *operands: (yes if p else no)(*operands),
    arange=torch.arange,
)


def case(*shapes):
    """A shape in a list is that of indices below 4."""

    def enter(function):
        rng = np.random.default_rng(len(CASES))
        arguments = [
            rng.integers(0, 4, x) if isinstance(x, list) else rng.normal(size=x).astype(np.float32)
            for x in shapes
        ]
        CASES[function.__name__.replace("_", " ")] = function, arguments

    return enter


@case((6, 3, 5), (16, 5), (16, 4), (16,), (3, 4))
def lstm(lib, x, w_in, w_hidden, bias, first):
    def step(carried, x):
        h, c = carried
        i, f, g, o = (x @ w_in.T + bias + h @ w_hidden.T).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    return lib.scan(step, (first, first * 2), x)


@case((5, 2, 8), (5, 2, 8), (5, 2, 8), (5, 2), (2, 8, 8))
def delta_rule(lib, q, k, v, gate, first):
    def step(state, token):
        q, k, v, gate = token
        state = state * gate.sigmoid()[:, None, None]
        state = state + k[:, :, None] * (v - (k[:, :, None] * state).sum(1))[:, None] / 8
        return state, (q[:, :, None] * state).sum(1)

    return lib.scan(step, first, (q, k, v, gate))[1]


@case((7,), (7, 2), ())
def trees_in_reverse(lib, a, b, first):
    def step(carry, x):
        total = carry["total"] * x["a"].cos() + x["b"][0].sum()
        return {"count": carry["count"] + 1, "total": total}, [total, None, {"same": x["a"]}]

    init = {"total": first, "count": (first * 0).long()}
    last, ys = lib.scan(step, init, {"a": a, "b": (b,)}, reverse=True)
    return last["total"], last["count"], ys[0], ys[2]["same"]


@case((3,), (3,), (3,))
def carries_that_change_places(lib, a, b, c):
    def step(carry, _):
        a, b, c, fixed = carry
        return (b, a, a * c + fixed, fixed), (a, c)

    return lib.scan(step, (a, b, a, c), length=5)


@case((4, 3, 2), (2,), (2, 2))
def nested_scans(lib, x, first, w):
    def inner(h, x):
        h = (h @ w + x).tanh()
        return h, h * 2

    def outer(h, rows):
        last, ys = lib.scan(inner, h.sin(), rows, reverse=True)
        return last * h + rows[0], ys

    return lib.scan(outer, first, x)


@case([6, 2], (4, 5), (5, 5), (5, 3), (2, 5))
def embedding_and_projection(lib, tokens, table, w, out, first):
    def step(carry, token):
        h, loss = carry
        h = (table[token] + h @ w).tanh()
        return (h, loss + (h @ out).logsumexp(-1).sum()), h @ out

    return lib.scan(step, (first, first.sum()), tokens)


@case((4, 3), (3,), (3, 3))
def a_table_that_the_carry_indexes(lib, table, first, w):
    def step(h, _):
        return (table[(h[:1] > 0).long() * 2][0] + h @ w).tanh(), h.detach() * h

    return lib.scan(step, first, length=4)


@case((3, 4, 4), (2, 4))
def layers(lib, weights, x):
    return lib.scan(lambda h, w: (h + (h @ w).softmax(-1), None), x, weights)[0]


@case((5, 3), (3, 3))
def no_carry(lib, x, w):
    return lib.scan(lambda _, x: (None, ((x @ w).relu(), w[0] * 2)), None, x)[1]


@case((5, 3), (5, 3))
def a_buffer_that_each_step_writes(lib, x, first):
    def step(rows, given):
        at, x = given
        rows = rows.index_copy(0, at[None], (rows.sum(0) * x)[None].tanh())
        return rows, rows.amax()

    return lib.scan(step, first, (lib.arange(5), x))


@case((4, 3), (3, 3))
def both_branches(lib, x, w):
    def choose(p):
        return lib.cond(p, lambda a, b: (a @ b, a), lambda a, _: (a.exp(), a * w.sum()), x, w)

    return choose(x.sum() < 1e9), choose(x.sum() > 1e9)


@case((8, 3), (3,), (3, 3))
def a_branch_in_a_scan(lib, x, first, w):
    def step(h, x):
        h = lib.cond(x[0] > 0, lambda: (h @ w).tanh(), lambda: h * x + 1)
        return h, h

    return lib.scan(step, first, x)


@case((4, 3), (3,))
def a_scan_in_a_branch(lib, x, first):
    def summed():
        return lib.scan(lambda h, x: (h * x + 1, h), first, x)[1]

    def inner():
        return lib.cond(x[0, 0] < 1e9, summed, lambda: x)

    return lib.cond(first[0] > 1e9, lambda: x * 3, inner)


@case((6, 6), (6,))
def while_conjugate_gradients(lib, root, b):
    def step(carry):
        x, r, p, count = carry
        image = (root.T @ root) @ p + p * 4
        rate = (r @ r) / (p @ image)
        left = r - rate * image
        return x + rate * p, left, left + (left @ left) / (r @ r) * p, count + 1

    init = b * 0, b, b, (b[0] * 0).long()
    return lib.while_loop(lambda c: c[1] @ c[1] > 1e-11, step, init)[0]


@case([5])
def while_in_a_scan(lib, starts):
    def collatz(carry):
        n, count = carry
        return lib.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    def step(total, start):
        count = lib.while_loop(lambda c: c[0] > 1, collatz, (start * 2 + 1, start * 0))[1]
        return total + count, count

    return lib.scan(step, starts[0], starts)


@case((3,), (100, 100))
def while_with_no_trip(lib, x, w):
    return lib.while_loop(lambda x: x.sum() > 1e9, lambda x: x + (w @ w)[0, :3], x)
