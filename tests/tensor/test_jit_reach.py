"""Less direct ways to capture a value, and other threads. The oracle is the function itself."""

import configparser
import contextlib
import functools
import importlib
import operator
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import snell
from snell.tensor import traces
from snell.tensor.capture.recording import Recording

jit = functools.partial(snell.jit, device="reference")
X = np.arange(1, 5, dtype=np.float32)


@pytest.fixture
def traced(monkeypatch):
    """Grows by one for each trace."""
    found, record = [], traces.Traces._record
    monkeypatch.setattr(traces.Traces, "_record", lambda *args: found.append(1) or record(*args))
    return found


def follows(f, change):
    jitted = jit(f)
    before = f(X)
    np.testing.assert_allclose(jitted(X), before)
    change()
    assert (f(X) != before).any()
    np.testing.assert_allclose(jitted(X), f(X))


@pytest.mark.parametrize(
    "read",
    [
        lambda held: getattr(held, f"w{len(X)}", 1),
        lambda held: 1 + hasattr(held, f"w{len(X)}"),
        lambda held: sum(vars(held).values()),
    ],
)
def test_a_new_attribute_with_a_computed_name_is_seen(read):
    held = SimpleNamespace(first=1)
    follows(lambda x: x * read(held), lambda: vars(held).update({f"w{len(X)}": 3}))


def test_a_metaclass_a_getter_a_dispatcher_and_a_parser_are_followed():
    class Meta(type):
        scale = 1

    class Model(metaclass=Meta):
        pass

    follows(lambda x: x * Model.scale, lambda: setattr(Meta, "scale", 2))
    held, get = SimpleNamespace(scale=1), operator.attrgetter("scale")
    follows(lambda x: x * get(held), lambda: setattr(held, "scale", 2))
    dispatch = functools.singledispatch(lambda _: 0)
    dispatch.register(int, lambda _: held.scale)
    follows(lambda x: x * dispatch(1), lambda: setattr(held, "scale", 3))
    parser = configparser.ConfigParser()
    parser["a"] = {"b": "1"}
    follows(lambda x: x * parser.getint("a", "b"), lambda: parser.set("a", "b", "2"))


@pytest.mark.parametrize(
    "body",
    [
        "return x * globals()['SC' + str('ALE')]",
        "return x * eval('SCALE + 0')",
        "from .settings import SCALE as found; return x * found",
        "import late_package.settings as found; return x * found.SCALE",
    ],
)
def test_a_computed_global_and_a_module_that_is_imported_late_are_guarded(
    body, tmp_path, monkeypatch
):
    (package := tmp_path / "late_package").mkdir()
    (package / "__init__.py").write_text(f"SCALE = 1\ndef f(x): {body}")
    (package / "settings.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    jitted = jit(importlib.import_module("late_package").f)
    try:
        np.testing.assert_array_equal(jitted(X), X)
        for name in ("late_package", "late_package.settings"):
            importlib.import_module(name).SCALE = 2
        np.testing.assert_array_equal(jitted(X), X * 2)
    finally:
        del sys.modules["late_package"]
        sys.modules.pop("late_package.settings", None)


def test_a_value_that_is_assigned_and_used_on_one_line_is_no_mere_counter():
    step, held = 0, SimpleNamespace(scale=None)

    def counted(x):
        nonlocal step
        return x * (step := step + 1)

    def defaulted(x):
        held.scale = found = held.scale or 2
        return x * found

    counted, defaulted = jit(counted), jit(defaulted)
    assert [counted(X)[0] for _ in range(3)] == [1, 2, 3]
    assert defaulted(X)[0] == 2
    held.scale = 5
    assert defaulted(X)[0] == 5


def test_a_copy_and_a_named_getattr_guard_no_other_attribute(traced):
    model = SimpleNamespace(w=X.copy(), steps=0, batches=iter(X))
    f = jit(lambda x: x * model.w.copy() * getattr(model, "scale", 1))
    for model.steps in range(3):
        np.testing.assert_array_equal(f(X), X * X)
    assert len(traced) == 1


def test_an_array_keeps_its_type_and_its_id():
    w = X.copy()
    rates = {id(w): 2}
    follows(lambda x: x * w if type(w) is np.ndarray else x, lambda: w.fill(7))
    follows(lambda x: x * w * rates.get(id(w), 1), lambda: w.fill(8))


def test_an_archive_of_arrays_can_be_captured(tmp_path):
    np.savez(tmp_path / "weights.npz", w=X)
    with np.load(tmp_path / "weights.npz") as archive:
        np.testing.assert_array_equal(jit(lambda x: x * archive["w"])(X), X * X)


def test_a_cache_keeps_no_stand_in_and_no_hidden_input():
    w = X.copy()
    array = functools.cache(lambda: w)
    table = functools.cache(lambda: snell.arange(4) * w + w * 2)
    f = jit(lambda x: x * array() + table())
    for x in (X, X[None]):
        np.testing.assert_array_equal(f(x), x * X + np.arange(4) * X + X * 2)
    assert array() is w


def test_a_graph_that_the_function_builds_takes_captured_arrays():
    w = X.copy()

    def f(x):
        y, graph = x * w, snell.Graph()
        graph.output("y", graph.input("x", (4,)) * w + w * 2)
        return y + graph.compile(device="reference")(x=X)["y"] * w

    follows(f, lambda: w.fill(7))


def without_gradients(w):
    with torch.no_grad():
        return w * 1


@pytest.mark.parametrize(
    "read", [lambda w: w.detach().cpu().numpy(), without_gradients, lambda w: w.float()]
)
def test_a_parameter_that_is_read_plainly_is_not_traced_for_every_call(read, traced):
    w, x = torch.nn.Parameter(torch.ones(4)), torch.from_numpy(X)
    f = jit(lambda x: x * read(w))
    f(x), f(x)
    assert len(traced) == 1
    w.data += 1
    torch.testing.assert_close(f(x), x * 2)


def test_a_parameter_that_is_also_read_plainly_keeps_its_gradient():
    w, x = torch.nn.Parameter(torch.ones(4)), torch.from_numpy(X)
    f = jit(lambda x: x * w.detach().numpy() * (w * 3))
    for calls in (1, 2):
        f(x).sum().backward()
        torch.testing.assert_close(w.grad, x * 3 * calls)


def test_a_generator_of_pytorchs_or_one_with_no_seed_draws_for_each_call():
    generator = torch.Generator()
    for draw in (
        lambda: torch.rand(4, generator=generator).numpy(),
        lambda: np.random.default_rng().random(4),
    ):
        f = jit(lambda x, draw=draw: x * draw())
        assert (f(X) != f(X)).any()


def test_pytorchs_gradient_mode_is_guarded():
    f = jit(lambda x: x * 2 if torch.is_grad_enabled() else x)
    assert f(X)[0] == 2
    with torch.no_grad():
        assert f(X)[0] == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_gradient_has_the_bounds_that_its_call_had(freeze):
    low, high = np.array(1.5, np.float32), np.array(2.5, np.float32)
    x = torch.tensor(X, requires_grad=True)
    expected = torch.autograd.grad(torch.nn.functional.hardtanh(x, 1.5, 2.5).sum(), x)
    y = jit(lambda x: x.hardtanh(low, high), freeze=freeze)(x)
    low += 1
    high += 1
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


# Other threads


def in_a_thread(f):
    thread = threading.Thread(target=f)
    thread.start()
    thread.join()


def test_a_write_that_comes_before_the_stand_in_is_kept(monkeypatch):
    model, new, watch = SimpleNamespace(w=X.copy()), X * 5, Recording._watch

    def late(*args):
        model.w = new
        watch(*args)

    f = jit(lambda x: x * (model.w + 0))
    with monkeypatch.context() as patch:
        patch.setattr(Recording, "_watch", late)
        f(X)
    assert model.w is new
    model.w = X * 6
    np.testing.assert_array_equal(f(X), X * X * 6)


def test_another_thread_may_update_an_array_during_a_trace():
    model = SimpleNamespace(w=X.copy())
    w, updates = model.w, [lambda: operator.iadd(model.w, 1)]

    def f(x):
        y = x * (model.w + 0)
        while updates:
            in_a_thread(updates.pop())
        return y

    jitted = jit(f)
    jitted(X)
    assert model.w is w
    np.testing.assert_array_equal(jitted(X), X * (X + 1))


def test_traces_that_overlap_leave_no_stand_in_in_a_tuple():
    model = SimpleNamespace(pair=(X.copy(), X.copy()))
    pair, has_begun, may_end = model.pair, threading.Lock(), threading.Lock()
    has_begun.acquire(), may_end.acquire()

    def second(x):
        has_begun.release()
        may_end.acquire(timeout=30)
        return x * model.pair[1]

    thread = threading.Thread(target=jit(second), args=(X,))

    def first(x):
        thread.start()
        has_begun.acquire(timeout=30)
        return x * model.pair[0]

    jit(first)(X)
    may_end.release()
    thread.join()
    assert all(map(operator.is_, model.pair, pair))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_leaves_no_stand_in(error):
    model = SimpleNamespace(w=X.copy(), seen=[])
    w = model.w

    def f(x):
        model.seen.append(model.w)
        raise error

    with contextlib.suppress(error):
        jit(f)(X)
    assert model.w is w
    assert model.seen[0] is w


def test_an_attribute_that_only_a_format_string_names_is_guarded():
    class Settings:
        scale = 2

    settings, x = Settings(), np.ones(1, np.float32)
    f = snell.jit(lambda x: x * float("{0.scale}".format(settings)), device="reference")  # noqa: UP030, UP032
    assert f(x) == 2
    settings.scale = 3
    assert f(x) == 3
