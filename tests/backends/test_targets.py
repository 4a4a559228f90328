"""Every instruction set and system, as far as this machine can try them."""

import platform
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.compiling import cached_attention, calls, heaviest, linear, normal, problems

import snell
from snell.backends.cpu import toolchain
from snell.backends.cpu.builder import source
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target, usable_targets
from snell.compiler.search.candidates import propose
from snell.runtime import layouts
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.tuning.fixtures import Fixture

HERE = Path(__file__).parent
SETS = {isa.name: isa for isa in INSTRUCTION_SETS}
MAGIC = {"linux": b"\x7fELF", "macos": b"\xcf\xfa\xed\xfe", "windows": b"MZ"}


def every_primitive():
    graph = snell.Graph()
    x, n = graph.input("x", (67,)), graph.input("n", (67,), snell.i32)
    for name, v in (("single", x), ("double", x.double())):
        rounded = v.floor() + v.round() + v.trunc() + v.fmod(3) + v.long() + v.half() + v.bfloat16()
        graph.output(
            name, v.exp2() + v.abs().log2() + v.sin() + (v * 1e7).cos() + v.abs().sqrt() + rounded
        )
    graph.output("whole", n // (n * 0 + 7) + n % 5)
    return graph


def dot_schedules(target):
    """A quantised or a 16-bit matmul by each row of the table that is exact for it."""
    scheduler = CpuScheduler(target.hardware(2))
    halves, whole = snell.Graph(), snell.Graph()
    x, w = (halves.input(name, (40, 64), snell.bf16) for name in "xw")
    halves.output("y", x @ w.T)
    x, w = whole.input("x", (40, 128), snell.i8), normal(48, 128) * 50
    whole.output("y", x.int() @ whole.weight("w", w.clip(-128, 127).astype(np.int8)).int().T)
    for graph in linear("q8_0", 64, 40), linear("q4_0", 64, 40), halves, whole:
        kernel = calls(graph, target)[-1]
        yield (first := propose(kernel, scheduler)).schedule
        for name, options in first.space.items():
            if name.startswith("instruction"):
                yield from (
                    propose(kernel, scheduler, {name: row}).schedule for row in options.ranked[1:]
                )


def schedules(target):
    kernels = [*calls(every_primitive(), target), heaviest(cached_attention(), target)]
    kernels += calls(linear("q8_0", 64, 40), target)[:1] + calls(linear("f32", 64, 40), target)
    kernels += calls(linear("mxfp4", 64, 40, rows=1), target)[-1:]  # it looks bytes up in a table
    return [
        *dot_schedules(target),
        *(propose(x, CpuScheduler(target.hardware(2))).schedule for x in kernels),
    ]


@pytest.mark.parametrize("name", SETS)
def test_every_dot_product_in_the_table_is_used(name):
    target = Target(SETS[name], "x86_64", "linux")
    used = {
        step.arguments[0]
        for schedule in dot_schedules(target)
        for step in schedule.steps
        if step.name == "use"
    }
    assert used >= {row.name for row in SETS[name].instructions if row.depth > 1}


@pytest.mark.parametrize(
    ("name", "architecture", "systems"),
    [
        ("neon-dot", "aarch64", ["macos"]),
        pytest.param("portable", "riscv64", ["linux"], marks=pytest.mark.slow),
        *(
            pytest.param(name, isa.architecture or "x86_64", list(MAGIC), marks=pytest.mark.slow)
            for name, isa in SETS.items()
        ),
    ],
)
def test_kernels_and_the_pool_compile_and_link(name, architecture, systems):
    targets = [Target(SETS[name], architecture, system) for system in systems]
    for text in ['#include "pool.c"', *(source(x)[0] for x in schedules(targets[0]))]:
        for target in targets:
            assert toolchain.compile_library(text, target).startswith(MAGIC[target.system])


def portable_pool(architecture, system):
    target = Target(SETS["portable"], architecture, system)
    return toolchain.compile_library('#include "pool.c"', target)


def load_commands(library):
    """The kind and the body of each, from a Mach-O file."""
    (count,), start = struct.unpack_from("<I", library, 16), 32
    for _ in range(count):
        kind, size = struct.unpack_from("<II", library, start)
        yield kind, library[start + 8 : start + size]
        start += size


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_library_asks_for_no_recent_system(architecture):
    build_version = dict(load_commands(portable_pool(architecture, "macos")))[0x32]
    patch, minor, major = struct.unpack_from("<BBH", build_version, 4)
    assert (major, minor, patch) == (11, 0, 0)

    windows = portable_pool(architecture, "windows")
    optional_header = struct.unpack_from("<I", windows, 0x3C)[0] + 24
    system, subsystem = struct.unpack_from("<H6xH", windows, optional_header + 40)
    assert max(system, subsystem) <= 10

    linux = portable_pool(architecture, "linux")
    assert b"libc.so" not in linux and b"GLIBC_" not in linux


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(x, id=x.isa.name, marks=[pytest.mark.slow] * (n > 0 and x.isa.lanes == 16))
        for n, x in enumerate(usable_targets())
    ],
)
def test_kernels_are_right_on_each_set_that_this_cpu_has(target):
    assert not any(problems([schedule], target)[0] for schedule in schedules(target))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avx512", "avx512-bf16"])
def test_avx512_rows_are_right_when_emulated(name, cache, monkeypatch):
    own = next((x for x in usable_targets() if x.isa.name in ("avx2", "neon")), None)
    if own is None:
        pytest.skip("the emulation needs a fused multiply-add")
    monkeypatch.setattr(
        toolchain, "FLAGS", (*toolchain.FLAGS, "-include", str(HERE / "emulated_avx512.h"))
    )
    target = replace(own, isa=replace(SETS[name], cpu=own.isa.cpu))
    assert not any(problems([schedule], target)[0] for schedule in schedules(target))


def assert_right_in_a_program_of_its_own(schedule, target, folder, emulator=(), header=None):
    text, scratch = source(schedule)
    (folder / "kernel.c").write_text(text)
    shutil.copy(HERE / "driver.c", folder)
    flags = [x for x in toolchain.FLAGS if x not in ("-nostdlib", "-ffreestanding", "-fPIC")]
    flags += ["-target", f"{target.architecture}-linux-musl", f"-mcpu={target.isa.cpu}"]
    flags += ["-I", toolchain.SOURCES, *(["-include", HERE / header] if header else [])]
    command = [toolchain.zig(), "cc", *flags, "driver.c", "-o", "driver"]
    subprocess.run(command, cwd=folder, check=True)
    for fixture in (Fixture.at(schedule.kernel, 37, style) for style in ("random", "extreme")):
        parts = [np.array(list(fixture.dims.values()), np.int64), *fixture.packed.values()]
        given = b"".join(np.int64(x.nbytes).tobytes() + x.tobytes() for x in parts)
        command = [*emulator, folder / "driver", str(scratch)]
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        ends = np.cumsum([x.nbytes for x in parts[1:-1]])
        buffers = np.split(np.frombuffer(done.stdout, np.uint8), ends)
        results = {
            x: layouts.unpack(x.layout, data, fixture.shape(x), x.dtype)
            for x, data in zip(fixture.packed, buffers, strict=True)
        }
        assert fixture.outlier(results) is None, schedule.steps


@pytest.mark.slow
@pytest.mark.parametrize("name", [x.name for x in INSTRUCTION_SETS if x.architecture == "aarch64"])
def test_neon_kernels_are_right_under_qemu(name, tmp_path):
    emulator = [] if platform.machine() == "aarch64" else [shutil.which("qemu-aarch64")]
    assert None not in emulator, "this test needs qemu-user"
    target = Target(SETS[name], "aarch64", "linux")
    for schedule in schedules(target):
        assert_right_in_a_program_of_its_own(schedule, target, tmp_path, emulator)


@pytest.mark.slow
def test_the_machine_code_for_amx_is_right_when_its_instructions_are_trapped(tmp_path):
    names = [x.isa.name for x in usable_targets() if x.system == "linux"]
    if "avx2" not in names or "amx" in names:
        pytest.skip("this takes Linux on an x86-64 without AMX")
    own = SETS["avx512" if "avx512" in names else "avx2"]
    target = Target(
        replace(SETS["amx"], cpu=f"{own.cpu}+amx_tile+amx_int8+amx_bf16"), "x86_64", "linux"
    )
    tried = [x for x in dot_schedules(target) if any(y.vector and y.vector.rows for y in x.stages)]
    assert len(tried) > 6
    for schedule in tried:
        assert_right_in_a_program_of_its_own(schedule, target, tmp_path, header="emulated_amx.h")
