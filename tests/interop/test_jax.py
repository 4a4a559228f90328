import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
from jax.experimental.serialize_executable import serialize
from support.cases.ops import CASES
from support.compiling import normal

import snell
from snell.backends.cpu import toolchain
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.driver.function import CompiledFunction
from snell.interop.jax import handler
from snell.interop.jax.batching import batched
from snell.ir.verifier import verify
from snell.tensor.traces import Form, Traces, flatten


@snell.jit
def layer(x, w):
    return (x @ w).softmax(-1)


def expected_layer(x, w):
    return jax.nn.softmax(x @ w)


def assert_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-4, atol=1e-5)


X, W = normal(5, 19), normal(19, 7)


def test_a_block_is_one_custom_call_and_no_callback():
    outer = jax.jit(lambda x: layer(x * 1.5, W) + 1)
    text = outer.lower(X).as_text()
    assert text.count("custom_call") == text.count("@snell_block") == 1
    assert "callback" not in text
    assert_close(outer(X), expected_layer(X * 1.5, W) + 1)


def test_structures_constants_and_every_kind_of_array():
    def f(xs, *, scale, cast):
        half, brain, mask, empty, one = xs
        sums = {"half": half * scale, "brain": brain + brain, "nothing": empty.sum(0) + one}
        return sums, (~mask, empty * 2, one, cast(mask))

    halves = jnp.float16(X), jnp.bfloat16(X)
    xs = (*halves, X > 0, np.zeros((0, 3), np.float32), np.float32(2))
    got = jax.jit(lambda xs: snell.jit(f)(xs, scale=2, cast=snell.Tensor.int))(xs)
    assert_close(got, f(xs, scale=2, cast=jnp.int32))
    assert jax.jit(lambda x: snell.jit(lambda x: x.shape[0])(x))(X) == 5


@pytest.mark.parametrize("wide", [False, True])
def test_results_have_64_bits_only_if_jax_does(wide):
    best = snell.jit(lambda x, y: (x.argmax(-1), x + y))
    with jax.enable_x64(wide):
        got = jax.jit(lambda x: best(x, np.ones(19)))(X)
        assert_close(got, (jnp.argmax(X, -1), jnp.asarray(X) + jnp.asarray(np.ones(19))))


@pytest.mark.parametrize("axes", [(0, None), (None, 2), (1, 0)])
def test_vmap_is_one_call_whichever_arguments_are_batched(axes):
    args = [
        x if axis is None else np.stack([x, x * 2, -x], axis)
        for x, axis in zip((X, W), axes, strict=True)
    ]
    assert_close(jax.vmap(layer, axes)(*args), jax.vmap(expected_layer, axes)(*args))
    text = jax.jit(jax.vmap(layer, axes)).lower(*args).as_text()
    assert text.count("custom_call") == 1
    assert "while" not in text


@pytest.mark.parametrize("count", [3, 0])
def test_nested_vmap_batches_views_scans_gathers_and_scatters(count):
    def ours(x, i):
        views = x.T.flip(0).pad((1, 0)).unfold(1, 2, 2).amax(-1).cumsum(1)
        return views, x[i], x.index_add(0, i, x[:3]), snell.arange(2)

    def theirs(x, i):
        views = jnp.pad(x.T[::-1], ((0, 0), (1, 0))).reshape(4, 3, 2).max(-1).cumsum(1)
        return views, x[i], x.at[i].add(x[:3]), jnp.arange(2)

    x, i = normal(2, 5, 4), np.int32([[4, 0, 4], [1, 2, 3], [0, 0, 0]])[:count]
    got, expected = (
        jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, i) for f in (snell.jit(ours), theirs)
    )
    assert_close(got, expected)


@pytest.mark.slow
def test_every_operation_can_be_batched():
    for name, case in CASES.items():
        xs = [np.asarray(x) for x in case.arguments]
        traces = Traces(partial(case.function, snell), "reference", None, None)
        block, call = traces.find(flatten((xs, {}))[0], [Form(x.shape, x.dtype) for x in xs])
        given, xs = xs, [*xs, *call.hidden]  # with the floats that it captures
        for x in given:
            verify(function := batched(block.function, [y is x for y in xs], 2))
            rows = [[y if y is not x else row for y in xs] for row in (x, np.flip(x))]
            inputs = [y if y is not x else np.stack([x, np.flip(x)]) for y in xs]
            got = CompiledFunction(name, function, block.settings).run(inputs)
            for a, *bs in zip(got, *map(block.run, rows), strict=True):
                np.testing.assert_allclose(np.float64(a), np.float64(bs), 1e-6, err_msg=name)


@pytest.mark.slow
def test_a_block_with_loops_is_mapped_and_differentiated():
    def recurrent(lib, x, w):
        def step(h, x):
            h = lib.cond(x[0] > 0, lambda: h @ w / 4, lambda: h * x)
            return h + 1, h

        return lib.scan(step, x[0], x)[1].sum()

    def run(f):
        batch = jnp.stack([X[:, :7], -X[:, :7]])
        return jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1)), (0, None)))(batch, W[:7])

    assert_close(run(snell.jit(partial(recurrent, snell))), run(partial(recurrent, jax.lax)))


def test_a_block_runs_inside_scan_and_cond():
    def run(f):
        def step(x, n):
            return x + n, jax.lax.cond(n % 2, f, lambda x, w: x @ w, x, W)

        return jax.lax.scan(step, X, jnp.arange(4))

    assert_close(run(layer), run(expected_layer))


@pytest.mark.parametrize(
    ("f", "bad"), [(lambda x, i: x[i] * 2, [1, 77]), (lambda x, i: x[:2] // i, [1, 0])]
)
def test_a_fault_is_an_xla_error_with_snells_message(f, bad):
    f, x, good = snell.jit(f), np.arange(5, dtype=np.int32), np.int32([1, 2])
    with pytest.raises(snell.SnellError, match=r"test_jax\.py:\d+") as eager:
        f(x, np.int32(bad))
    with pytest.raises(jax.errors.JaxRuntimeError) as error:
        jax.jit(f)(x, np.int32(bad)).block_until_ready()
    assert str(eager.value) in str(error.value)
    assert_close(jax.jit(f)(x, good), f(x, good))


def test_a_check_holds_under_jit_vmap_and_grad():
    loss = snell.jit(lambda p, y: (p.binary_cross_entropy(y), p * 2))
    p, good, bad = np.float32([[0.5], [0.5]]), np.float32([[1], [0]]), np.float32([[1], [255]])
    for f in (lambda p, y: jax.vmap(loss)(p, y)[1], jax.grad(lambda p, y: loss(p, y)[0])):
        assert np.isfinite(jax.jit(f)(p, good)).all()
        errors = jax.errors.JaxRuntimeError, ValueError  # the latter, once JAX has cached the call
        with pytest.raises(errors, match=r": binary.* target .*\n.*test_jax"):
            jax.jit(f)(p, bad).block_until_ready()


def test_only_an_output_that_kernels_read_back_is_kept_out_of_xlas_memory(monkeypatch):
    @snell.jit
    def f(x, w):
        return (y := x @ w), y.T @ y

    blocks, enrol = [], handler.enrol
    monkeypatch.setattr(handler, "enrol", lambda x: blocks.append(x) or enrol(x))
    assert_close(jax.jit(f)(X, W), (y := X @ W, y.T @ y))
    assert [bool(x.copy) for x in handler._Callable(*blocks).ports] == [False, False, True, False]


def test_subnormals_are_kept_although_xla_flushes_its_own():
    x = np.full(3, 1e-40, np.float32)
    assert np.asarray(jax.jit(snell.jit(lambda x: x + x))(x)).tolist() == (x + x).tolist()


def test_xlas_threads_and_pythons_share_the_pool():
    xs, w = [normal(96, 64) * n for n in range(6)], normal(64, 96)
    expected, outer = [layer(x, w) for x in xs], jax.jit(layer)

    def agrees(n):
        f = outer if n % 3 else layer
        return all(np.array_equal(f(xs[n], w), expected[n]) for _ in range(100))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(agrees, range(6)))


def test_an_executable_outlives_its_function():
    compiled = jax.jit(snell.jit(lambda x: x @ W)).lower(X).compile()
    jax.clear_caches()
    gc.collect()
    assert_close(compiled(X), X @ W)


def test_what_jax_cannot_do_with_a_block_is_refused():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: layer(x, W), [X], [X])
    with pytest.raises(snell.DeviceError, match="only for snell's device cpu, not for reference"):
        jax.jit(snell.jit(abs, device="reference"))(X)
    with pytest.raises(snell.DeviceError, match="only on JAX's cpu platform"):
        jax.jit(layer).trace(X, W).lower(lowering_platforms=("tpu",))
    with pytest.raises(snell.DTypeError, match="u4"):
        jax.jit(snell.jit(lambda x: x.to(snell.u4)))(X)


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "of one argument, in jit": lambda f: jax.jit(jax.grad(f, 1)),
    "for each example": lambda f: jax.vmap(jax.grad(f, 1), (0, None)),
    "second order": lambda f: jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum(), 1),
    "over devices": lambda f: jax.grad(
        jax.shard_map(
            lambda x, w: jax.lax.psum(f(x, w), "rows"),
            mesh=jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,)),
            in_specs=(jax.P("rows"), jax.P()),
            out_specs=jax.P(),
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_gradients_agree_with_jaxs_own(name):
    def loss(f):
        return lambda x, w: (f(x, w) ** 2).sum()

    got = TRANSFORMS[name](loss(layer))(X, W)
    expected = TRANSFORMS[name](loss(lambda x, w: jax.nn.softmax(x @ w)))(X, W)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, expected)


def test_one_traced_function_gives_each_gradient_in_any_order():
    ours = jax.jit(lambda x, w: (layer(x, w) ** 2).sum())
    for n in (0, 1, 0):
        expected = jax.grad(lambda x, w: (jax.nn.softmax(x @ w) ** 2).sum(), n)(X, W)
        np.testing.assert_allclose(jax.grad(ours, n)(X, W), expected, rtol=1e-4, atol=1e-5)


def test_a_gradient_that_nothing_reads_is_not_computed():
    text = jax.jit(jax.grad(lambda x, w: layer(x, w)[0, 0], 1)).lower(X, W).as_text()
    (call,) = [line for line in text.splitlines() if "custom_call" in line]
    assert call.endswith(f"-> tensor<{W.shape[0]}x{W.shape[1]}xf32>")


def test_integers_and_narrowed_results_pass_through_a_gradient():
    pick = snell.jit(lambda x, i: (x[i].double() * 3, x.argmax()))
    got = jax.grad(lambda x: pick(x, np.int32([2, 2, 0]))[0].sum())(np.ones(3, np.float32))
    assert got.tolist() == [3, 0, 6]


@pytest.mark.parametrize(
    ("isa", "architecture", "system"),
    [("neon", "aarch64", "linux"), ("neon", "aarch64", "macos"), ("avx2", "x86_64", "windows")],
)
def test_the_handler_compiles_and_links_elsewhere(isa, architecture, system):
    source = Path(handler.__file__).with_suffix(".c").read_text("utf-8")
    target = Target(next(x for x in INSTRUCTION_SETS if x.name == isa), architecture, system)
    assert b"enrol" in toolchain.compile_library(source, target, ["-I", jax.ffi.include_dir()])


ANOTHER_PROCESS = """
import pickle, sys, jax, numpy as np, snell
from jax.experimental.serialize_executable import deserialize_and_load

x = np.ones(4, np.float32)
saved = pickle.load(sys.stdin.buffer)
for by in (3, 2):
    jax.jit(snell.jit(lambda x: x * np.full(4, by, np.float32)))(x)
    try:
        print(deserialize_and_load(*saved)(x)[0])
    except jax.errors.JaxRuntimeError as error:
        print(error)
"""


def test_another_process_runs_a_saved_executable_only_with_the_same_block():
    double = jax.jit(snell.jit(lambda x: x * np.full(4, 2, np.float32)))
    saved = pickle.dumps(serialize(double.lower(np.ones(4, np.float32)).compile()))
    printed = subprocess.check_output([sys.executable, "-c", ANOTHER_PROCESS], input=saved)
    assert b"this process hasn't compiled" in printed
    assert printed.split()[-1] == b"2.0"


@pytest.mark.parametrize("use", [lambda x, w: x @ w, lambda x, w: x @ (w * w).T.T])
def test_a_captured_tracer_gets_its_gradient(use):
    held = {}
    block = snell.jit(lambda x: use(x, held["w"]).tanh())

    def loss(w, f):
        held["w"] = w
        return f(X).sum()

    for w in (W, W * 2):
        expected = jax.grad(loss)(w, lambda x: jnp.tanh(use(x, held["w"])))
        assert_close(jax.grad(loss)(w, block), expected)
        assert_close(jax.jit(jax.grad(loss), static_argnums=1)(w, block), expected)


def test_captured_arrays_of_any_width_are_seen_to_change():
    rows, w = np.array([0, 1]), jnp.ones(X.shape[1])
    block = snell.jit(lambda x: x[rows] * w)
    for _ in range(2):
        expected = jax.grad(lambda x: (x[rows] * w).sum())(X)  # noqa: B023
        assert_close(jax.grad(lambda x: block(x).sum())(X), expected)
        rows[0], w = 2, w * 3
