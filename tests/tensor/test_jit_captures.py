"""The oracle is the function itself, run by NumPy or PyTorch without `jit`."""

import collections
import dataclasses
import functools
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import snell
from snell.driver import building
from snell.tensor import traces

jit = functools.partial(snell.jit, device="reference")
X = np.arange(1, 5, dtype=np.float32)
GLOBAL = None
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each program that is compiled."""
    found, build = [], building.build
    monkeypatch.setattr(building, "build", lambda *args: found.append(1) or build(*args))
    return found


class Counted:
    """A jitted function, and how often it has been traced."""

    def __init__(self, f, **options):
        self.count = 0

        def counting(*args):
            self.count += 1
            return f(*args)

        self.jitted = jit(counting, **options)

    def __call__(self, *args):
        return self.jitted(*args)


def agree(jitted, f, *args):
    np.testing.assert_allclose(jitted(*args), f(*args), rtol=1e-6)


# Each gives a function that reads a value, and one that puts another value in its place.


def in_a_cell(w):
    def put(new):
        nonlocal w
        w = new

    return lambda x: x * w, put


def in_a_global(w):
    put = functools.partial(setattr, sys.modules[__name__], "GLOBAL")
    put(w)
    return lambda x: times_global(x), put


def times_global(x):
    return x * GLOBAL


def in_a_default(w):
    def f(x, w=w):
        return x * w

    return f, lambda new: setattr(f, "__defaults__", (new,))


def in_a_keyword_default(w):
    def f(x, *, w=w):
        return x * w

    return f, lambda new: f.__kwdefaults__.update(w=new)


def in_nested_containers(w):
    held = {"layers": [None, Pair(1, (w, 2))]}

    def put(new):
        held["layers"][1] = Pair(1, (new, 2))

    return lambda x: x * held["layers"][1].second[0], put


def in_a_module(w):
    module = types.ModuleType("settings")
    module.w = w
    return lambda x: x * module.w, functools.partial(setattr, module, "w")


def in_a_class(w):
    class Base:
        scale = w

    class Model(Base):
        @property
        def factor(self):
            return self.scale

        def apply(self, x):
            return x * self.factor

    return Model().apply, functools.partial(setattr, Base, "scale")


def shadowing_a_class(w):
    class Model:
        scale = w

        def __call__(self, x):
            return x * self.scale

    return (model := Model()), functools.partial(setattr, model, "scale")


def in_a_slot(w):
    @dataclasses.dataclass(slots=True)
    class Model:
        w: object

    model = Model(w)
    return lambda x: x * model.w, functools.partial(setattr, model, "w")


def by_a_computed_name(w):
    model, n = types.SimpleNamespace(w1=w), 1
    return lambda x: x * getattr(model, f"w{n}"), functools.partial(setattr, model, "w1")


def in_a_partial(w):
    held = [functools.partial(lambda w, x: x * w, w)]

    def put(new):
        held[0] = functools.partial(lambda w, x: x * w, new)

    return lambda x: held[0](x), put


def under_a_nested_jit(w):
    f, put = in_a_cell(w)
    inner = jit(f)
    return lambda x: inner(x + 0), put


def under_a_key_that_is_an_object(w):
    key = Pair(1, 2)
    held = collections.OrderedDict({key: w})
    return lambda x: x * held[key], functools.partial(held.__setitem__, key)


def in_a_user_dict(w):
    held = collections.UserDict(w=w)
    return lambda x: x * held["w"], functools.partial(held.__setitem__, "w")


def in_a_view_of_a_dict(w):
    held = {"w": w}
    view = types.MappingProxyType(held)
    return lambda x: x * view["w"], functools.partial(held.__setitem__, "w")


def in_a_thread_local(w):
    held = threading.local()
    held.w = w
    return lambda x: x * held.w, functools.partial(setattr, held, "w")


PLACES = [
    *(in_a_cell, in_a_global, in_a_default, in_a_keyword_default, in_nested_containers),
    *(in_a_module, in_a_class, shadowing_a_class, in_a_slot, by_a_computed_name, in_a_partial),
    in_a_view_of_a_dict,
    *(under_a_nested_jit, under_a_key_that_is_an_object, in_a_user_dict, in_a_thread_local),
]


@pytest.mark.parametrize("place", PLACES)
def test_a_captured_array_is_a_hidden_input(place, builds):
    w = X + 1
    f, put = place(w)
    jitted = Counted(f)
    np.testing.assert_array_equal(jitted(X), X * w)
    w *= 2
    np.testing.assert_array_equal(jitted(X), X * w)
    assert len(builds) == 1
    assert jitted.count == 1 or place is in_a_view_of_a_dict  # which can't hold a stand-in
    for new in (X - 7, np.ones((2, 4), np.float32), X.astype(np.float64)):
        put(new)
        np.testing.assert_array_equal(jitted(X), X * new, strict=True)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_captured_number_is_guarded(place, freeze):
    f, put = place(2)
    jitted, x = Counted(f, freeze=freeze), np.int32([2**24 + 1])
    assert jitted(x).tolist() == jitted(x).tolist() == [2**25 + 2]
    assert jitted.count == 1
    put(2.0)
    assert jitted(x).dtype == np.float32
    put(3)
    assert jitted(x).tolist() == [3 * 2**24 + 3]


def test_a_frozen_array_is_a_constant_until_another_takes_its_place():
    w = X.copy()
    f = jit(lambda x: x * w + w.T * 2, freeze=True)
    first = f(X)
    w += 1
    np.testing.assert_array_equal(f(X), first)
    w = X * 3
    np.testing.assert_array_equal(f(X), X * w + w * 2)


VIEWS = {
    "T": lambda x, w: x @ w.T,
    "row": lambda x, w: x * w[1],
    "rows": lambda x, w: sum(x * row for row in w),
    "slices": lambda x, w: x * w[None, 1:, ...][:, ::2].swapaxes(0, 1),
    "reshape": lambda x, w: x @ w.reshape(4, -1),
    "on the left": lambda x, w: (w @ x).sum() - w / x,
    "shape": lambda x, w: x * w.shape[0] * len(w) * w.ndim + w,
}
DERIVED = {
    "product": lambda x, w: x * (w * 2),
    "of a view": lambda x, w: x @ (w.T + 1),
    "both": lambda x, w: x * w + abs(w - 3),
    "copy": lambda x, w: x * w[[2, 0]],
    "reshaped copy": lambda x, w: x @ w.T.reshape(4, 3).reshape(12).reshape(4, 3),
    "element": lambda x, w: x * w[0, 1].item(),
    "number": lambda x, w: x * float(w.sum()),
    "branch": lambda x, w: x if w.max() > 20 else -x,
    "list": lambda x, w: x * w.tolist()[1][2],
}
LIBRARIES = [np.array, torch.tensor]


@pytest.mark.parametrize("array", LIBRARIES)
@pytest.mark.parametrize("name", [*VIEWS, *DERIVED])
def test_what_is_derived_from_a_captured_array_follows_it(name, array):
    w, x = array(np.arange(12, dtype=np.float32).reshape(3, 4)), array(X)
    use = (VIEWS | DERIVED)[name]

    def f(x):
        return use(x, w)

    jitted = Counted(f)
    for _ in range(2):
        agree(jitted, f, x)
    assert jitted.count == 1
    w *= 3
    agree(jitted, f, x)
    w = w - 20
    agree(jitted, f, x)
    assert name in DERIVED or jitted.count == 1


@pytest.mark.parametrize(
    "derive",
    [
        np.exp,
        np.asarray,
        np.array,
        np.sort,
        np.float32,
        lambda w: np.concatenate([w[:2], w[2:]]),
        lambda w: np.frombuffer(memoryview(w), np.float32).copy(),
        lambda w: torch.from_numpy(w).numpy() + 1,
        lambda w: torch.tensor(w).numpy(),
        lambda w: np.arange(99, dtype=np.float32)[w.astype(int)],
        lambda w: w[::-1],
        lambda w: w + isinstance(w, np.ndarray),
    ],
)
def test_new_elements_for_numpy_to_derive_from_compile_nothing(derive, builds):
    w = X.copy()

    def f(x):
        return x * derive(w)

    jitted = jit(f)
    for _ in range(3):
        agree(jitted, f, X)
        w += 1
    assert len(builds) == 1
    assert type(w) is np.ndarray


def test_an_array_that_only_a_library_holds_is_guarded():
    table = functools.cache(lambda: np.ones(4, np.float32))
    f = jit(lambda x: x * table())
    f(X)
    table()[:] = 5
    np.testing.assert_array_equal(f(X), X * 5)


def test_two_places_that_held_one_array_may_part():
    a = b = X.copy()
    f = jit(lambda x: x * a + b)
    f(X)
    b = X * 2
    np.testing.assert_array_equal(f(X), X * a + b)


def test_a_function_that_draws_random_numbers_draws_for_each_call(builds):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    f = jit(lambda x: x + rng.random(4, np.float32))
    for _ in range(3):
        np.testing.assert_array_equal(f(X), X + twin.random(4, np.float32))
    assert len(builds) == 1
    for g in (lambda x: x + np.random.rand(4), lambda x: x + torch.rand(4)):
        g = jit(g)
        assert (g(X) != g(X)).all()


def test_functions_flags_and_the_environment_are_guarded(monkeypatch):
    import os

    model = types.SimpleNamespace(act=abs, names={"a"}, steps=0, sizes=list(range(40)))

    def f(x):
        y = model.act(x - 2) * model.sizes[30] + ("b" in model.names) + hasattr(model, "bias")
        return y * float(os.environ.get("FACTOR", "1"))

    jitted = Counted(f)
    changes = [
        lambda: setattr(model, "act", lambda x: x * x),
        lambda: model.names.add("b"),
        lambda: model.sizes.__setitem__(30, 7),
        lambda: setattr(model, "bias", None),
        lambda: monkeypatch.setenv("FACTOR", "3"),
    ]
    agree(jitted, f, X)
    for change in changes:
        change()
        agree(jitted, f, X)
    model.steps += 1
    agree(jitted, f, X)
    assert jitted.count == len(changes) + 1


def test_a_function_that_keeps_count_of_its_traces_is_traced_once_for_each_shape():
    n, log, counts, stats = 0, [], collections.Counter(), {"calls": [0], "seen": [], "scale": 2}
    record = log.append

    @jit
    def f(x):
        nonlocal n
        n = n + 1
        log.append(x.shape)
        record(None)
        counts[x.shape] += 1
        stats["calls"][0] += 1
        stats["seen"].append(1)
        stats["last"] = x.shape
        return x * stats["scale"]

    for _ in range(3):
        f(X), f(X[:2])
    assert n == 2
    stats["scale"] = 3
    np.testing.assert_array_equal(f(X), X * 3)


def test_state_that_the_function_both_changes_and_uses_is_never_stale():
    class Model:
        step, table = 0, None

        def counted(self, x):
            self.step += 1
            return x * self.step

        def lazy(self, x):
            if self.table is None:
                self.table = np.ones(4, np.float32)
            return x * self.table

    model = Model()
    counted, lazy = jit(model.counted), jit(model.lazy)
    assert [counted(X)[0] for _ in range(3)] == [1, 2, 3]
    lazy(X)
    model.table = X
    np.testing.assert_array_equal(lazy(X), X * X)


@pytest.mark.slow
def test_a_large_packages_model_is_captured_without_its_code_being_run():
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model, x = transformers.LlamaForCausalLM(config), torch.ones(4)

    def f(x):
        return x @ model.lm_head.weight.T * model.config.rms_norm_eps

    jitted, modules = Counted(f), set(sys.modules)
    for model.config.rms_norm_eps in (1.0, 1.0, 2.0):
        torch.testing.assert_close(jitted(x), f(x))
    assert jitted.count == 1
    assert not any(name.startswith("transformers") for name in sys.modules.keys() - modules)


# Arguments


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Mutable:
    value: object


HOLDERS = {
    "itself": (lambda c: c, lambda c: c),
    "frozen": (Frozen, lambda c: c.value),
    "mutable": (Mutable, lambda c: c.value),
    "nested": (lambda c: Frozen((Frozen(c),)), lambda c: c.value[0].value),
    "namedtuple": (lambda c: Pair(0, c), lambda c: c.second),
    "set": (lambda c: {c}, min),
    "frozenset": (lambda c: frozenset([(c,)]), lambda c: min(c)[0]),
    "key": (lambda c: {c: None}, min),
    "deep key": (lambda c: {(Frozen(c),): None}, lambda c: min(c)[0].value),
    "closure": (lambda c: lambda: c, lambda c: c()),
    "numpy": (lambda c: Frozen(np.array(c)[()]), lambda c: c.value.item()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_constants_that_compare_equal_are_told_apart(holder):
    wrap, unwrap = HOLDERS[holder]
    f = Counted(lambda x, held: (x + 1, repr(unwrap(held))))
    for _ in range(2):
        for text in ("1", "1.0", "True", "0.0", "-0.0", "nan"):
            value = float(text) if text == "nan" else eval(text)
            assert f(X, wrap(value))[1] == text
    assert f.count == 6


def test_each_instance_has_its_own_attributes_and_none_is_kept_alive():
    class Model:
        def __init__(self, scale):
            self.w, self.scale = X * scale, scale

        @jit
        def __call__(self, x):
            return x * self.w + self.scale

    for scale in range(4):
        model = Model(scale)
        np.testing.assert_array_equal(model(X), X * X * scale + scale)
        references = weakref.ref(model), weakref.ref(model.w)
        del model
        gc.collect(0)
        assert [x() for x in references] == [None, None]


def test_a_container_of_the_users_own_class_keeps_its_methods_and_attributes():
    class Scaled(Pair):
        def total(self):
            return self.first * factor

    class Tagged(list):
        scale = 1

    tagged, f = Tagged([X]), jit(lambda pair, items: pair.total() + items[0] * items.scale)
    for factor, tagged.scale in ((1, 2), (3, 2), (3, 5)):
        np.testing.assert_array_equal(f(Scaled(X, 0), tagged), X * (factor + tagged.scale))


def test_a_view_that_the_function_stores_is_a_true_array():
    class Model:
        w = X.copy()

        @functools.cached_property
        def transposed(self):
            return self.w.T

    model = Model()
    jit(lambda x: x * model.transposed)(X)
    assert type(model.transposed) is np.ndarray


def test_the_number_of_traces_is_bounded(monkeypatch):
    monkeypatch.setattr(traces, "MOST_TRACES", 5)
    monkeypatch.setattr(traces, "MOST_VARIANTS", 3)
    held = [0]
    known = traces.Traces(lambda c: c + held[0], "reference", None, None)
    for c in range(4):
        for held[0] in range(4):
            assert known.find(*traces.flatten(((c,), {})))[1].trace.result == c + held[0]
    assert sorted(map(len, known._known.values())) == [2, 3]


def test_threads_that_trace_at_once_leave_the_array_in_its_place():
    model, barrier = types.SimpleNamespace(w=X.copy()), threading.Barrier(2, timeout=30)
    w, results = model.w, []

    def f(x):
        barrier.wait()
        return x * model.w

    functions = [jit(f), jit(f)]
    threads = [threading.Thread(target=lambda g=g: results.append(g(X))) for g in functions]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    np.testing.assert_array_equal(results, [X * X] * 2)
    assert model.w is w


# What can't be honoured is refused


def subtract(w, x):
    w -= 1


def subtract_a_tensor(w, x):
    w -= x


def assign(w, x):
    w[0] = 9


def through_a_view(w, x):
    half = w.reshape(2, 2)[1]
    half *= 2


@pytest.mark.parametrize("array", LIBRARIES)
@pytest.mark.parametrize("update", [subtract, subtract_a_tensor, assign, through_a_view])
def test_an_update_in_place_is_refused_and_changes_nothing(update, array):
    w = array(X)
    for f in (lambda x: update(w, x) or x, lambda x: update(x, x) or x):
        jitted = jit(f)
        for _ in range(2):
            with pytest.raises(snell.GraphError, match="in place"):
                jitted(array(X))
    assert w.tolist() == X.tolist()


def test_a_librarys_own_ways_to_update_are_refused():
    w, t = X.copy(), torch.ones(4)
    updates = [lambda: w.fill(0), lambda: np.add(w, 1, out=w), lambda: np.copyto(w, 7)]
    for update in (*updates, lambda: t.mul_(2), lambda: torch.exp(t, out=t)):
        with pytest.raises(snell.GraphError, match=r"captured array [wt] in place"):
            jit(lambda x, update=update: (update(), x)[1])(X)


def test_an_augmented_assignment_that_changes_no_callers_array_is_fine():
    def f(x, rate):
        y = x * 2
        y += x
        low, high = y[:2], y[2:]
        low *= 3
        rate *= 2
        return (low + high) * rate

    agree(jit(f), f, X, np.float32(3))


def test_an_augmented_assignment_may_be_differentiated():
    def f(x):
        y = x.exp()
        y *= x
        return snell.autograd.grad(y.sum(), x)

    np.testing.assert_allclose(jit(f)(X), np.exp(X) * (X + 1), rtol=1e-6)


@pytest.mark.parametrize("alias", [lambda y: y, lambda y: y[1:]])
@pytest.mark.parametrize("updated", [0, 1])
def test_an_update_that_another_name_shows_is_seen_by_it(alias, updated):
    def f(x):
        y = x * 2
        both = [y, alias(y)]
        both[updated] += 1
        return both[1 - updated].sum()

    agree(jit(f), f, X)


def test_a_change_to_a_container_among_the_arguments_is_refused():
    def step(parameters):
        parameters["w"] = parameters["w"] - 1
        return parameters["w"].sum()

    with pytest.raises(snell.GraphError, match="changes a list or a dict"):
        jit(step)({"w": X})


def test_a_tensor_that_is_stored_outside_is_refused_and_the_old_value_stays():
    model, log = types.SimpleNamespace(state=X), []

    def recur(x):
        model.state = model.state + x
        return x

    def remember(x):
        model.last = {"y": x * 2}

    for f, path in ((recur, "model.state"), (remember, "model.last"), (log.append, "")):
        with pytest.raises(snell.GraphError, match=f"stores a tensor in {path}"):
            jit(lambda x, f=f: f(x))(X)
    assert model.state is X


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("make", [lambda: np.ma.array(X, mask=X > 3), lambda: np.matrix(X)])
def test_an_array_that_is_more_than_its_elements_is_refused(make):
    odd, graph = make(), snell.Graph()
    graph.output("y", graph.input("x", odd.shape) * 2)
    uses = [
        lambda: jit(lambda x: x.sum())(odd),
        lambda: jit(lambda x: x * odd)(X),
        lambda: jit(lambda x, y: x * y)(torch.ones(4, requires_grad=True), odd),
        lambda: graph.compile(device="reference")(x=odd),
        lambda: graph.state("s", odd),
        lambda: graph.weight("w", odd),
    ]
    for use in uses:
        with pytest.raises(snell.ArgumentError, match=type(odd).__name__):
            use()


# Results


def test_objects_in_a_result_hold_new_arrays_for_each_call():
    class Plain:
        __slots__ = ("y",)

    @jit
    def f(x, options):
        plain = Plain()
        plain.y = x + 1
        groups = collections.defaultdict(list, a=[x * 3])
        return Frozen({"inner": Mutable(x * 2), "options": options}), plain, groups

    options = [Mutable(1), Mutable(1)]
    results = [f(x, given) for x, given in zip((X, -X), options, strict=True)]
    for x, given, (frozen, plain, groups) in zip((X, -X), options, results, strict=True):
        np.testing.assert_array_equal(frozen.value["inner"].value, x * 2, strict=True)
        np.testing.assert_array_equal(plain.y, x + 1, strict=True)
        np.testing.assert_array_equal(groups["a"][0], x * 3, strict=True)
        assert frozen.value["options"] is given
        assert groups["b"] == []


@pytest.mark.parametrize("f", [lambda x: (y for y in x), lambda x: lambda: x])
def test_a_result_that_hides_tensors_is_refused(f):
    with pytest.raises(snell.GraphError, match="can't be made again"):
        jit(f)(X)
