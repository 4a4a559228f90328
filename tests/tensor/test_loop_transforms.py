"""`vmap` and `jvp` go through `scan`, `cond` and `while_loop`."""

import numpy as np
import pytest
import torch
from support.compiling import normal

import snell
from snell.autograd import grad, jvp


def _run(function, *args, device="reference"):
    return snell.jit(function, device=device)(*args)


def _scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def _while(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


EAGER = _scan, lambda p, yes, no, x: yes(x) if p else no(x), _while
TRACED = snell.scan, snell.cond, snell.while_loop


def recurrent(control, w, xs):
    scan, cond, _ = control

    def step(carry, x):
        h, scale = carry
        h = cond(x[0] > 0, lambda h: (h @ w).tanh() + x[0].sqrt(), lambda h: h * x * scale, h)
        return (h, cond(scale.sum() > 0, lambda s: s - 1, lambda s: s * s, scale)), h.sum()

    (h, scale), ys = scan(step, (w[0], w[1]), xs)
    return h * scale + ys.sum()


def newton(control, w, xs):
    goal = xs.square().sum(0) * 50 + w[0].abs()
    _, root = control[2](
        lambda c: ((c[1] * c[1] - goal).abs() > 1e-3).any(),
        lambda c: (c[0] + 1, (c[1] + goal / c[1]) / 2),
        (0, goal),
    )
    return control[2](lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].sin()), (0, root))[1]


def _arguments(*batch):
    return [torch.from_numpy(normal(*x, dtype=np.float64)) for x in ((3, 3), (*batch, 5, 3))]


@pytest.mark.slow
@pytest.mark.parametrize("function", [recurrent, newton])
def test_each_member_takes_its_own_way(function, device):
    w, batch = (x.float() for x in _arguments(4))
    mapped = snell.vmap(lambda w, xs: function(TRACED, w, xs), (None, 0))
    expected = torch.stack([function(EAGER, w, xs) for xs in batch])
    torch.testing.assert_close(_run(mapped, w, batch, device=device), expected, rtol=0, atol=1e-4)


def test_gradients_of_a_batch_and_a_batch_of_gradients():
    def loss(w, xs):
        return recurrent(TRACED, w, xs).sum()

    def both(w, batch):
        each = snell.vmap(lambda w, xs: grad(loss(w, xs), [w, xs]), (None, 0))(w, batch)
        return each, grad(snell.vmap(loss, (None, 0))(w, batch).sum(), [w, batch])

    w, batch = _arguments(4)
    each, whole = _run(both, w, batch)
    members = [(w.requires_grad_(), xs.clone().requires_grad_()) for xs in batch]
    slopes = [torch.autograd.grad(recurrent(EAGER, *own).sum(), own) for own in members]
    of_w, of_xs = map(torch.stack, zip(*slopes, strict=True))
    torch.testing.assert_close([*each, *whole], [of_w, of_xs, of_w.sum(0), of_xs])


@pytest.mark.parametrize("function", [recurrent, newton])
def test_tangents(function):
    primals = tuple(_arguments())
    tangents = tuple(x.flip(0) for x in primals)
    got = _run(lambda *xs: jvp(lambda *own: function(TRACED, *own), *xs), primals, tangents)
    expected = torch.autograd.functional.jvp(lambda *xs: function(EAGER, *xs), primals, tangents)
    torch.testing.assert_close(got, expected)


def test_a_member_raises_nothing_where_it_does_not_go():
    def member(table, start):
        def advance(carry):
            table.graph.require(carry[0] >= 0, "a negative start")
            return carry[0] + 1, carry[1] + table[carry[0]]

        total = snell.while_loop(lambda carry: carry[0] < 3, advance, (start, 0.0))[1]
        return snell.cond(start < 3, lambda: total + table[start], lambda: total - 1)

    table, mapped = np.float32([1, 10, 100]), snell.vmap(member, (None, 0))
    assert _run(mapped, table, np.int64([0, 2, 7])).tolist() == [112, 200, -1]
    assert _run(mapped, table, np.int64([7, 8])).tolist() == [-1, -1]
    with pytest.raises(snell.CheckError, match="a negative start"):
        _run(mapped, table, np.int64([0, -1]))


def test_complex_values_go_through_all_of_them():
    def filtered(pole, xs):
        return snell.scan(lambda h, x: (pole * h + x,) * 2, xs[0] * 0, xs)[1]

    def mapped(pole, batch):
        pole, batch = snell.view_as_complex(pole), snell.view_as_complex(batch)
        both = snell.vmap(lambda xs: jvp(filtered, (pole, xs), (pole * 0, xs)))(batch)
        return [*map(snell.view_as_real, both)]

    pole, batch = np.float32([0.6, 0.7]), normal(2, 70, 2)
    gaps = np.arange(70)[:, None] - np.arange(70)
    expected = (batch @ [1, 1j]) @ np.tril((pole @ [1, 1j]) ** gaps).T
    for got in _run(mapped, pole, batch):
        np.testing.assert_allclose(got @ [1, 1j], expected, atol=1e-4)
