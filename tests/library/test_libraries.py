"""C libraries, called as their users call them."""

import os
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import libraries
from support.compiling import normal
from support.libraries import Library, build, feed
from support.random_graphs import random_graph

import snell
from snell.backends.cpu import toolchain
from snell.backends.cpu.targets import usable_targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they load and link as Linux does")
CALLER = Path(__file__).with_name("caller.c")
ZIG_CACHE = Path(sys.prefix, "zig-cache")  # a C library for another system takes a minute
SIZES = 1, 7, 100, 33, 7
BEST = usable_targets()[0].isa.name
IS_X86 = platform.machine() == "x86_64"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    build(libraries.graph(), folder := tmp_path_factory.mktemp("built"))
    return folder


def zig(*arguments, folder):
    caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(ZIG_CACHE))
    subprocess.run([toolchain.zig(), *arguments], cwd=folder, env=os.environ | caches, check=True)


def call(folder, *command, **environment):
    """Runs the caller, and gives the instruction set that the library chose."""
    program = libraries.graph().compile(device="reference")
    with (folder / "cases").open("wb") as file:
        for rows in SIZES:
            given = feed(rows)
            for array in (np.array(rows), *given.values(), *program(**given).values()):
                file.write(array.tobytes())
    other = bytearray((folder / "tiny.weights").read_bytes())
    other[20] ^= 1  # within the checksum
    (folder / "other.weights").write_bytes(other)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)} | environment
    command = [*command, "tiny.weights", "cases", "other.weights"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_it_gives_pythons_bits_and_leaves_nothing_behind(built):
    before = psutil.Process().num_threads(), psutil.Process().num_fds()
    library = Library(built, threads=3)
    assert psutil.Process().num_threads() == before[0] + 2
    outputs = [(np.empty((n, 35), "f4"), np.empty(35, "f4")) for n in SIZES]
    for rows, own in zip(SIZES, outputs, strict=True):
        library(rows, *feed(rows).values(), *own)
    library.close()
    assert (psutil.Process().num_threads(), psutil.Process().num_fds()) == before
    program = snell.load(built / "saved.snell")
    for rows, own in zip(SIZES, outputs, strict=True):
        np.testing.assert_array_equal(np.vstack(own), np.vstack([*program(**feed(rows)).values()]))


def test_a_c_program_calls_it_from_two_threads_and_is_refused_bad_arguments(built):
    zig("cc", CALLER, "-O1", "-I.", "-L.", "-ltiny", "-o", "caller", folder=built)
    assert call(built, "./caller") == BEST
    needed = set(re.findall(rb"lib[a-z+]+\.so\.\d|ld-linux", (built / "libtiny.so").read_bytes()))
    assert needed <= {b"libc.so.6"}


def test_weights_of_another_build_or_cut_short_are_refused(built, tmp_path):
    build(libraries.graph(seed=1), tmp_path)
    own = (tmp_path / "tiny.weights").read_bytes()
    for data, problem in [
        ((built / "tiny.weights").read_bytes(), "another build"),
        (own[:-1], "is damaged"),
        (b"", "isn't a file of"),
    ]:
        (tmp_path / "tiny.weights").write_bytes(data)
        with pytest.raises(OSError, match=problem):
            Library(tmp_path)


NAMES = ["*/ int x; /*", "a-b", "a_b", "int", "??/", "\\", 'ü"\n#define tiny', "%s$#", ""]


def test_names_stay_text_and_the_header_is_c_and_cpp(tmp_path):
    graph = snell.Graph()
    size = graph.dim("*/\n#error", max=2)
    total = sum(graph.input(name, (size,)) for name in NAMES)
    for number, name in enumerate(NAMES):
        graph.output(name, total + number)
    build({"open": graph, "*/ x": graph}, tmp_path, instruction_sets=[BEST])
    (tmp_path / "user.c").write_text('#include "tiny.h"\n#include "tiny.h"\n')
    strict = (
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pedantic",
        "-trigraphs",
        "-c",
        "user.c",
        "-o",
        "user.o",
    )
    zig("cc", "-std=c99", *strict, folder=tmp_path)
    zig("cc", "-x", "c++", "-std=c++11", *strict, folder=tmp_path)
    library, outputs = Library(tmp_path), [np.empty(1, "f4") for _ in NAMES]
    library(1, *[np.ones(1, "f4") for _ in NAMES], *outputs, entry="open_2")
    assert [x.item() for x in outputs] == list(range(len(NAMES), 2 * len(NAMES)))
    with pytest.raises(ValueError, match=r"dim \*/\n#error is 3, past"):
        library(3, *outputs, *outputs, entry="x")


@pytest.mark.slow
def test_a_guard_on_the_dims_is_checked(tmp_path):
    graph = snell.Graph()
    a, b = graph.dim("a", max=16, min=2), graph.dim("b", max=16, min=2)
    graph.output("y", graph.input("x", (a,))[:b] * 2)
    build(graph, tmp_path, instruction_sets=[BEST])
    library, x, y = Library(tmp_path), normal(4), np.empty(3, "f4")
    library(4, 3, x, y)
    np.testing.assert_array_equal(y, x[:3] * 2)
    with pytest.raises(ValueError, match="with these dims, the slice's bound b is outside size a"):
        library(2, 3, x, y)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_random_graphs_give_pythons_bits(tmp_path_factory, seed):
    sample, folder = random_graph(random.Random(seed)), tmp_path_factory.mktemp("random")
    build(sample.graph, folder, instruction_sets=[BEST])
    library, program = Library(folder), snell.load(folder / "saved.snell")
    for _ in range(4):
        inputs, dims = program._signatures["main"].bind(arguments := sample.arguments())
        expected = list(program(**arguments).values())
        got = list(map(np.empty_like, expected))
        library(*map(int, dims), *(inputs[x] for x in program._signatures["main"].inputs), *got)
        assert [x.tobytes() for x in got] == [x.tobytes() for x in expected]
    library.close()


@pytest.mark.slow
def test_two_archives_link_into_one_cpp_program(tmp_path):
    build(libraries.graph(), tmp_path, is_static=True)
    build(libraries.graph(1), tmp_path, name="other", is_static=True)
    archives = "-Wl,--whole-archive", "libtiny.a", "libother.a", "-Wl,--no-whole-archive"
    command = "g++", "-I.", "-x", "c++", CALLER, "-x", "none", *archives, "-o", "caller"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert call(tmp_path, "./caller") == BEST


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_it_is_clean_under_a_sanitizer(sanitizer, tmp_path):
    flag = f"-fsanitize={sanitizer}"
    build(libraries.graph(), tmp_path, is_static=True, flags=[flag])
    assert f"__{sanitizer[0]}san_".encode() in (tmp_path / "libtiny.a").read_bytes()
    # An older gcc's library has these two only under their plain names.
    renames = [f"--redefine-sym=__tsan_{name}={name}" for name in ("memcpy", "memset")]
    subprocess.run(["objcopy", *renames, "libtiny.a"], cwd=tmp_path, check=True)
    subprocess.run(
        ["gcc", flag, "-I.", CALLER, "libtiny.a", "-o", "caller"], cwd=tmp_path, check=True
    )
    assert call(tmp_path, "setarch", "-R", "./caller") == BEST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "cpus"),
    [
        ("aarch64", {"max": "neon-dot", "cortex-a53": "neon"}),
        ("x86_64", {"Haswell": "avx2", "Nehalem": "portable"}),
    ],
)
def test_it_chooses_its_code_for_an_emulated_cpu(architecture, cpus, tmp_path):
    emulator = shutil.which(f"qemu-{architecture}")
    assert emulator, "this test needs qemu-user"
    sets = list(cpus.values()) if platform.machine() == architecture == "aarch64" else ()
    build(
        libraries.graph(),
        tmp_path,
        f"{architecture}-linux-musl",
        is_static=True,
        instruction_sets=sets,
    )
    target = "-target", f"{architecture}-linux-musl"
    zig("cc", *target, "-O1", "-I.", CALLER, "libtiny.a", "-o", "caller", folder=tmp_path)
    assert {cpu: call(tmp_path, emulator, "-cpu", cpu, "./caller") for cpu in cpus} == cpus


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="Wine runs this machine's own instructions")
def test_the_windows_build_runs_under_wine(tmp_path):
    build(libraries.graph(), tmp_path, "x86_64-windows")
    zig(
        "cc",
        "-target",
        "x86_64-windows-gnu",
        "-O1",
        "-I.",
        CALLER,
        "tiny.lib",
        "-o",
        "caller.exe",
        folder=tmp_path,
    )
    wine = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=d",
    }
    assert call(tmp_path, "wine", "caller.exe", **wine) in (BEST, "avx2")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["arm64-macos", "x86_64-apple-darwin", "aarch64-linux-gnu.2.28"])
def test_a_program_links_with_a_library_for_another_system(target, tmp_path):
    build(libraries.graph(), tmp_path, target)
    triple = libraries.Platform.named(target).triple
    zig(
        "cc",
        "-target",
        triple,
        "-O1",
        "-I.",
        "-L.",
        CALLER,
        "-ltiny",
        "-o",
        "caller",
        folder=tmp_path,
    )
    assert b"libtiny." in (tmp_path / "caller").read_bytes()
