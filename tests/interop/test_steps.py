"""What a function that is called again and again with its state needs of `torch.compile`."""

import functools
import gc
import os
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.testing import assert_close

import snell
from snell.backends.cpu.pool import Pool
from snell.ir.graph import Op


@pytest.fixture(autouse=True)
def _afresh():
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(f, dynamic=None, **options):
    options = {"fallback": False, "device": "reference"} | options
    return torch.compile(f, backend="snell", dynamic=dynamic, options=options)


class State:
    def __init__(self, rows):
        self.rows = rows


def append(state, x):
    state.rows = torch.cat([state.rows, x])
    return state.rows.sum(0)


def accumulate(state, x):
    state.rows.add_(x.sum(0))
    return state.rows * 2


def read(state, x):
    return state.rows.sum(0) + x.sum(0)


@pytest.mark.parametrize(
    ("f", "dynamic", "traces"),
    [(append, None, 1), (accumulate, None, 1), (append, False, 3), (read, None, 2)],
)
def test_only_a_function_that_keeps_tensors_is_traced_for_any_size_at_once(f, dynamic, traces):
    fast = compiled(f, dynamic)
    for length in (2, 5, 7):
        rows, x = torch.randn(length + 1, 4), torch.randn(length, 4)
        ours, theirs = State(rows.clone()), State(rows)
        assert_close((fast(ours, x), ours.rows), (f(theirs, x), theirs.rows))
    assert counters["stats"]["unique_graphs"] == traces


def dynamic_rows(*lengths, width=3):
    tensors = [torch.randn(n, width) for n in lengths]
    for x in tensors:
        torch._dynamo.mark_dynamic(x, 0)
    return tensors


def test_many_equal_sizes_are_one_dim_until_they_differ(compilations):
    def f(xs):
        return [torch.cat([x, x.sum(0, True)]) for x in xs]

    fast = compiled(f)
    for lengths in ([5] * 6, [9] * 6, [4, 4, 4, 7, 7, 7], [3, 3, 3, 8, 8, 8], [2] * 6):
        xs = dynamic_rows(*lengths)
        assert_close(fast(xs), f(xs))
    assert [len(x._function().dims) for x in compilations] == [1, 2]


def test_sizes_that_an_operator_needs_equal_are_one_dim_and_no_constant(compilations):
    def f(q, k, v):
        return functional.scaled_dot_product_attention(*(x[None, None] for x in (q, k, v)))

    fast = compiled(f)
    for length in (5, 6, 70):
        args = torch.randn(1, 3), *dynamic_rows(length, length)
        assert_close(fast(*args), f(*args))
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x[:, None, None, None] * x[:, None, None] * x[:, None] * x).sum(),
        lambda x: torch.complex(*[(x[:, None, None] * x[:, None] * x).expand(2, -1, -1, -1)] * 2),
    ],
)
def test_dims_reach_less_far_where_their_product_would_overflow(f, compilations):
    fast = compiled(f, dynamic=True)
    for x in (torch.randn(3), torch.randn(7)):
        assert_close(fast(x), f(x), rtol=1e-4, atol=1e-4)
    assert len(compilations) == 1


def store(cache, at, x):
    return cache.index_copy_(0, at, x).sum(0)


def store_and_read_the_old(cache, at, x):
    old = cache.clone()
    return cache.index_copy_(0, at, x).cumsum(0) + old.flip(0)


def store_and_return_a_copy(cache, at, x):
    return cache.index_copy_(0, at, x).clone()


def store_and_return_a_view(cache, at, x):
    return cache.index_copy_(0, at, x)[1:]


def store_twice(cache, at, x):
    between = cache.index_copy_(0, at, x).sum(0)
    return cache.index_add_(0, at - 1, x + between).sum(0)


@pytest.mark.parametrize(
    "f",
    [store, store_and_read_the_old, store_and_return_a_copy, store_and_return_a_view, store_twice],
)
def test_an_argument_that_is_written_in_part_ends_as_in_eager(f):
    fast, ours = compiled(f, device="cpu"), torch.randn(6, 3)
    theirs, results = ours.clone(), []
    for place in (1, 4):
        at, x, version = torch.tensor([place]), torch.randn(1, 3), ours._version
        results.append((fast(ours, at, x), f(theirs, at, x)))
        assert ours._version > version
    assert_close(ours, theirs)
    assert_close(*zip(*results, strict=True))


def test_a_part_is_written_without_a_copy_of_the_whole_and_only_within_it(compilations):
    fast, memory = compiled(store, device="cpu"), torch.zeros(8, 3)
    assert fast(memory[:6], torch.tensor([5]), torch.ones(1, 3)).tolist() == [1] * 3
    function = compilations[0]._function()
    assert ([x.op for x in function.updates], len(function.outputs)) == ([Op.INPUT], 1)
    with pytest.raises(snell.OutOfRangeError):
        fast(memory[:6], torch.tensor([6]), torch.ones(1, 3))
    assert memory.sum(1).tolist() == [0, 0, 0, 0, 0, 3, 0, 0]


def test_an_argument_with_gaps_is_written_too():
    memory = torch.zeros(6, 6)
    compiled(store, device="cpu")(memory[:, ::2], torch.tensor([2]), torch.ones(1, 3))
    assert memory[2].tolist() == [1, 0] * 3


def test_parameters_are_followed_when_they_move_and_are_not_kept_alive():
    layer, x = nn.Linear(6, 3), torch.randn(2, 6)
    fast = compiled(layer)
    for _ in range(2):
        for _ in range(4):
            layer.weight.data.mul_(-2)
            assert_close(fast(x), layer(x))
        old = weakref.ref(layer.weight.untyped_storage())
        layer.weight.data = torch.randn(3, 6)
        gc.collect()
        assert old() is None


def test_a_tensor_with_a_static_address_is_not_frozen(compilations):
    fast = compiled(lambda x, y: x @ y, freeze=True)
    for _ in range(2):
        x, y = torch.randn(2, 3), torch.randn(3, 3)
        torch._dynamo.mark_static_address(y)
        assert_close(fast(x, y), x @ y)
    assert len(compilations) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it needs forks, and GNU's OpenMP calls")
def test_a_large_call_runs_on_pytorchs_threads_but_not_in_a_forked_child(monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    teams, shared = [], Pool.shared
    monkeypatch.setattr(Pool, "shared", lambda *args: teams.append(args[2]) or shared(*args))
    fast, x = compiled(lambda x: x @ x, device="cpu"), torch.ones(256, 256)
    for _ in range(3):
        assert (fast(x).numpy() == 256).all()
    assert len(teams) == 3 and all(teams)
    if not (child := os.fork()):
        try:
            os._exit(0 if (fast(x).numpy() == 256).all() and teams[-1] is None else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
