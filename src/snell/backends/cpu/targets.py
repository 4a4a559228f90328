"""The instruction sets, with their tables of instructions, and which of them this CPU has."""

import contextlib
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from snell.backends.cpu.features import features
from snell.ir.dtypes import bf16, f32, f64, i8, i16, i32, u8
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.instructions import Instruction

I16_MAX = 32767
USUAL_PRIVATE_CACHE = 512 * 1024  # where the system doesn't say


def _fma(lanes: int) -> tuple[Instruction, ...]:
    text = "__builtin_elementwise_fma({a}, {b}, {acc})"
    return tuple(
        Instruction(f"fma_{x}", text, (x, x), x, lanes, any_width=True) for x in (f32, f64)
    )


def _x86_dots(lanes: int, suffix: str, signed: str) -> tuple[Instruction, ...]:
    """vpmaddubsw multiplies unsigned by signed bytes, and adds pairs, saturating at 16 bits."""
    pairs, short = f"vpmaddubsw{suffix}", f"i16x{2 * lanes}"
    widened = f"vpmaddwd{suffix}(%s, ({short})1)"
    added = f"pin_i32x{lanes}({{acc}} + {widened})"
    sizes = f"BITS(u8x{4 * lanes}, __builtin_elementwise_abs({{a}}))"

    def in_runs(words: int) -> Instruction:
        """So many words are added in 16 bits."""
        a, b = f"WORD(u8x{4 * lanes}, {{a}}, {{a_stride}}, %d)", f"EACH(u32x{lanes}, {{b}}, %d)"
        parts = (f"{pairs}({a % n}, BITS(i8x{4 * lanes}, {b % n}))" for n in range(words))
        return Instruction(
            f"vpmaddubsw_{words}",
            added % " + ".join(parts),
            *((u8, i8), i32, lanes, 4),
            cost=2 * words + 1,
            temporaries=3,
            product=I16_MAX // (2 * words),
            words=words,
        )

    return (
        *map(in_runs, (4, 2)),
        Instruction(
            "vpmaddubsw_i16",
            f"pin_{short}({{acc}} + {pairs}({{a}}, {{b}}))",
            *((u8, i8), i32, lanes, 4),
            cost=2,
            temporaries=3,
            accumulator=i16,
            finish=widened % "{acc}",
            total=2 * I16_MAX,  # each 16-bit sum takes half of the products
        ),
        Instruction(
            "vpmaddubsw",
            added % f"{pairs}({{a}}, {{b}})",
            *((u8, i8), i32, lanes, 4),
            cost=3,
            temporaries=3,
            product=I16_MAX // 2,
        ),
        Instruction(
            "vpmaddubsw_signed",
            added % f"{pairs}({sizes}, {signed})",
            *((i8, i8), i32, lanes, 4),
            cost=4,
            temporaries=4,
            magnitude=127,  # b takes a's sign, and -128 has no opposite
        ),
    )


_AVX512 = _fma(16) + _x86_dots(16, "_512", "{a} < 0 ? -{b} : {b}")
_VNNI = Instruction("vpdpbusd", "vpdpbusd({acc}, {a}, {b})", (u8, i8), i32, 16, 4)
_AVX2 = _fma(8) + _x86_dots(8, "", "vpsignb({b}, {a})")
_AVX_VNNI = Instruction("vpdpbusd", "vpdpbusd_256({acc}, {a}, {b})", (u8, i8), i32, 8, 4)
_BF16_DOT = Instruction("vdpbf16ps", "vdpbf16ps({acc}, {a}, {b})", (bf16, bf16), f32, 16, 2)
_SDOT = Instruction("sdot", "sdot({acc}, {a}, {b})", (i8, i8), i32, 4, 4)
_BFDOT = Instruction("bfdot", "bfdot({acc}, {a}, {b})", (bf16, bf16), f32, 4, 2)
_MATRICES = "({acc}, {a}, {a_stride}, {b}, {b_stride}%s)"
_SMMLA, _BFMMLA = (
    Instruction(
        name,
        name + _MATRICES % "",
        *((operand, operand), result, 4, 4 // operand.itemsize),
        cost=2,
        temporaries=5,
        finish="row_of_squares({acc}, {row})",
        height=2,
        words=2,
    )
    for name, operand, result in (("smmla", i8, i32), ("bfmmla", bf16, f32))
)
# A tile of AMX has up to 16 words, and takes about a cycle for each. Four hold the operands.
_AMX = tuple(
    Instruction(
        f"{name}_{words}",
        name + _MATRICES % f", {words}",
        *((operand, operand), result, 16, 4 // operand.itemsize),
        cost=2 * max(words, 8),
        finish=f"ROW_OF_TILE({result}x16, {{acc}}, {{row}})",
        height=16,
        words=words,
        accumulators=4,
    )
    for name, operand, result in (("tdpbssd", i8, i32), ("tdpbf16ps", bf16, f32))
    for words in (16, 8, 4)
)
_SMULL = Instruction(
    "smull",
    "sadalp({acc}, addp(smull({a}, {b}), smull2({a}, {b})))",
    *((i8, i8), i32, 4, 4),
    cost=4,
    temporaries=2,
    product=I16_MAX // 2,
)
_PORTABLE_DOT = Instruction(
    "portable_dot",
    "{acc} + halves(low_bytes({a}) * low_bytes({b})) + halves(high_bytes({a}) * high_bytes({b}))",
    *((i8, i8), i32, 4, 4),
    cost=10,
    temporaries=6,
)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str | None  # None for any
    needs: tuple[str, ...]  # features, as `features.py` names them
    cpu: str  # the -mcpu of `zig cc`
    lanes: int  # of 32 bits, in a vector
    registers: int  # for vectors
    instructions: tuple[Instruction, ...]
    extends: str = ""  # a set whose tuning records it shares, since few kernels use its own rows
    loads_first: bool = False  # as in `Cpu`


_V3 = ("AVX2", "FMA3", "F16C")
_V4 = (*_V3, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
_WIDE = "x86_64_v4-prefer_256_bit"  # or clang splits each vector in two, and runs out of registers
INSTRUCTION_SETS = (  # best first
    InstructionSet(
        "amx",
        "x86_64",
        (*_V4, "AVX512VNNI", "AVX512BF16", "amx_int8", "amx_bf16"),
        f"{_WIDE}+avx512vnni+avx512bf16+amx_tile+amx_int8+amx_bf16",
        16,
        32,
        (*_AVX512, _VNNI, _BF16_DOT, *_AMX),
        extends="avx512-vnni",
    ),
    InstructionSet(
        "avx512-bf16",
        "x86_64",
        (*_V4, "AVX512VNNI", "AVX512BF16"),
        f"{_WIDE}+avx512vnni+avx512bf16",
        16,
        32,
        (*_AVX512, _VNNI, _BF16_DOT),
        extends="avx512-vnni",
    ),
    InstructionSet(
        "avx512-vnni",
        "x86_64",
        (*_V4, "AVX512VNNI"),
        f"{_WIDE}+avx512vnni",
        16,
        32,
        (*_AVX512, _VNNI),
    ),
    InstructionSet("avx512", "x86_64", _V4, _WIDE, 16, 32, _AVX512),
    InstructionSet(
        "avx-vnni",
        "x86_64",
        (*_V3, "avx_vnni"),
        "x86_64_v3+avxvnni",
        8,
        16,
        (*_AVX2, _AVX_VNNI),
        extends="avx2",
    ),
    InstructionSet("avx2", "x86_64", _V3, "x86_64_v3", 8, 16, _AVX2),
    InstructionSet(
        "neon-i8mm",
        "aarch64",
        ("ASIMDDP", "bf16", "i8mm"),
        "baseline+dotprod+bf16+i8mm",
        4,
        32,
        (*_fma(4), _SDOT, _BFDOT, _SMMLA, _BFMMLA),
        extends="neon-dot",
    ),
    InstructionSet(
        "neon-bf16",
        "aarch64",
        ("ASIMDDP", "bf16"),
        "baseline+dotprod+bf16",
        4,
        32,
        (*_fma(4), _SDOT, _BFDOT),
        extends="neon-dot",
    ),
    InstructionSet(
        "neon-dot", "aarch64", ("ASIMDDP",), "baseline+dotprod", 4, 32, (*_fma(4), _SDOT)
    ),
    InstructionSet("neon", "aarch64", (), "baseline", 4, 32, (*_fma(4), _SMULL, _PORTABLE_DOT)),
    # An engine such as V8 moves a trip's arithmetic behind all of its loads.
    InstructionSet(
        "simd128", "wasm32", (), "generic+simd128", 4, 16, (_PORTABLE_DOT,), loads_first=True
    ),
    InstructionSet("portable", None, (), "baseline", 4, 16, (_PORTABLE_DOT,)),
)


@dataclass(frozen=True)
class Target:
    """Everything that generated code depends on."""

    isa: InstructionSet
    architecture: str
    system: str  # linux, macos or windows

    def hardware(self, threads: int) -> Cpu:
        isa, name = self.isa, self.isa.extends or self.isa.name
        cache, rows = _private_cache(), isa.instructions
        return Cpu(name, isa.lanes, isa.registers, threads, cache, rows, isa.loads_first)


def usable_targets() -> list[Target]:
    """The targets that run on this machine, best first."""
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64", "ppc64le": "powerpc64le"}.get(
        machine, machine
    )
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    return [
        Target(isa, architecture, system)
        for isa in INSTRUCTION_SETS
        if isa.architecture in (architecture, None) and features().issuperset(isa.needs)
    ]


def _private_cache() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    return USUAL_PRIVATE_CACHE
