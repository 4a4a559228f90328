import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from snell.ir.symbolic import Var, as_expr, at_most, maximum, minimum, recombine

N = Var("n", 1, 12)
I, J, K = Var("i", 0, 11, N.expr), Var("j", 0, 7), Var("k", -5, 20)  # noqa: E741
OPERATIONS = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (minimum, min),
    (maximum, max),
]


def grow(children):
    """Each is an expression beside a function that computes the same thing on integers."""
    divisors = st.sampled_from(
        [
            *map(constant, (1, 2, 3, 4, 8, 16, 24, -2, -3)),
            variable(N),
            (N.expr + 2, lambda v: v[N] + 2),
        ]
    )
    dividing = st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2])
    triples = st.tuples(st.sampled_from(OPERATIONS), children, children) | st.tuples(
        dividing, children, divisors
    )
    return triples.map(
        lambda t: (t[0][0](t[1][0], t[2][0]), lambda v: t[0][1](t[1][1](v), t[2][1](v)))
    )


def constant(n):
    return as_expr(n), lambda _: n


def variable(var):
    return var.expr, lambda values: values[var]


leaves = st.sampled_from([*map(variable, (N, I, J, K)), *map(constant, (-3, 0, 1, 2, 4, 8, 32))])
expressions = st.recursive(leaves, grow, max_leaves=8)
points = st.integers(1, 12).flatmap(
    lambda n: st.fixed_dictionaries(
        {N: st.just(n), I: st.integers(0, n - 1), J: st.integers(0, 7), K: st.integers(-5, 20)}
    )
)


@settings(max_examples=1000)
@given(expressions, expressions, points)
def test_simplifying_keeps_values_and_bounds_hold(first, second, values):
    (a, plain), (b, other) = first, second
    assert a.evaluate(values) == recombine(a).evaluate(values) == plain(values)
    assert a.lo <= plain(values) <= a.hi
    assert not at_most(a, b) or plain(values) <= other(values)


def test_equal_sizes_are_equal():
    n = N.expr
    assert (n + 3) * 2 - 6 == n * 2
    assert (n * 6) // 3 == n + n
    assert n - n == 0
    assert n != n + 1


def test_ranges_remove_divisions():
    n, i, j, k = (x.expr for x in (N, I, J, K))
    assert ((j * n + i) // n, (j * n + i) % n) == (j, i)
    assert (i * 8 + j) % 16 == i % 2 * 8 + j
    assert recombine(k // 32 * 32 + k // 4 % 8 * 4 + k % 4) == k


def test_what_may_be_false_is_not_proved():
    assert at_most(I.expr + 1, N.expr)
    assert not at_most(I.expr + 2, N.expr)
    assert (K.expr * 8 + I.expr) // 8 != K.expr
