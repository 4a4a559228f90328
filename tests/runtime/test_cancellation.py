"""Calls that would take many minutes, and forks during calls."""

import _thread
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.server import eventually

import snell
from snell.runtime import cancellation

pytestmark = pytest.mark.timeout(240)
ENDLESS = 2**40


def after(looks):
    """Unwanted at the last of so many looks."""
    answers = iter([False] * (looks - 1))
    return cancellation.when(lambda: next(answers, True))


def is_calling():
    return any(x.name == "snell-call" for x in threading.enumerate())


def waves(graph):
    return snell.arange(graph.dim("n", max=ENDLESS)).float().sin()


@pytest.fixture(scope="module")
def summing():
    """All of its work is in a few tasks, each of them one loop."""
    graph = snell.Graph()
    count, total = graph.state("count", np.int32(0)), graph.state("total", np.zeros(3, np.float32))
    graph.update(count, count + 1)
    graph.update(total, total + waves(graph).sum())
    graph.output("y", count + 0)
    return graph.compile()


def test_ctrl_c_stops_a_call_and_leaves_its_state_as_it_was(summing):
    program = summing.clone()
    program(n=3)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: (eventually(is_calling), _thread.interrupt_main()))
        program(n=ENDLESS)
    assert program(n=2)["y"] == 1
    np.testing.assert_allclose(program.state["total"], 2 * np.sin(1) + np.sin(2), rtol=1e-6)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no such timer")
def test_a_signal_whose_handler_returns_lets_the_call_go_on(summing):
    seen = []

    def handler(*_):
        seen.append(1)
        if len(seen) == 3:
            raise TimeoutError

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            summing.clone()(n=ENDLESS)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("n", [2, ENDLESS])
def test_a_call_that_waits_for_anothers_can_be_cancelled(summing, n):
    is_over, has_begun = threading.Event(), threading.Event()

    def hog():
        with cancellation.when(lambda: has_begun.set() or is_over.is_set()):
            summing.clone()(n=ENDLESS)

    with ThreadPoolExecutor(1) as pool:
        first, program = pool.submit(hog), summing.clone()
        has_begun.wait()
        try:
            with pytest.raises(cancellation.CancelledError), after(3):
                while True:  # the other may not have the pool yet
                    program(n=n)
        finally:
            is_over.set()
        assert isinstance(first.exception(), cancellation.CancelledError)


def test_a_long_call_that_nobody_stops_gives_its_result_and_its_faults():
    graph = snell.Graph()
    x, at = graph.input("x", (8000,)), graph.input("at", (1,), snell.i64)
    graph.output("y", (x[:, None] * x).sin().sum(1) * x[at])
    program, x = graph.compile(), np.full(8000, 0.5, np.float32)
    with pytest.raises(snell.OutOfRangeError):
        program(x=x, at=[8000])
    np.testing.assert_allclose(program(x=x, at=[0])["y"], 4000 * np.sin(0.25), rtol=1e-4)


def in_child(holds):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(int(not holds()))
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:os.fork:RuntimeWarning")
class TestForks:
    def test_a_child_can_call_what_another_thread_was_calling(self):
        graph, is_over = snell.Graph(), threading.Event()
        graph.output("y", waves(graph).sum())
        program = graph.compile()

        def hog():
            with cancellation.when(is_over.is_set):
                program(n=ENDLESS)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(hog)
            try:
                eventually(is_calling)
                assert in_child(lambda: np.isclose(program(n=2)["y"], np.sin(1)))
            finally:
                is_over.set()

    def test_a_child_finds_the_state_between_two_calls(self, summing):
        program, is_over = summing.clone(), threading.Event()

        def busy():
            while not is_over.is_set():
                program(n=10**6)

        def is_whole():
            one = program.clone()
            one.reset()
            one(n=10**6)
            return np.allclose(program.state["total"], one.state["total"] * program(n=1)["y"])

        with ThreadPoolExecutor(1) as pool:
            pool.submit(busy)
            try:
                assert all(in_child(is_whole) for _ in range(3))
            finally:
                is_over.set()
