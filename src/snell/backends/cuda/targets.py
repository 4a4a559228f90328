"""The generations of GPU, with their tables of instructions."""

import re
from dataclasses import dataclass

from snell.ir.dtypes import DType, bf16, f16, f32, f64, i8, i32
from snell.schedulers.gpu.hardware import BulkCopies, Fragment, Gpu, Matrix, MatrixLoads
from snell.schedulers.instructions import Instruction

OLDEST = 80  # compute capability, times ten
HOPPER = 90
WARP, WARPGROUP = 32, 128  # threads
VECTOR_BYTES = 16  # that a thread moves at once, and so the alignment of every buffer
LONGEST_NAME = 27  # of the hardware, before any suffix

_LDMATRIX = MatrixLoads(rows=8, row_bytes=16, most=4)
_TMA = BulkCopies(
    most_dims=5,
    longest_side=256,
    longest_extent=2**31 - 1,
    longest_stride=2**40 - 1,
    alignment=16,
    producers=WARPGROUP,  # the fewest that can hand registers over
    producer_registers=40,
)

_LANE = (
    *(Instruction(f"fma_{x}", "fused({a}, {b}, {acc})", (x, x), x, WARP) for x in (f32, f64)),
    Instruction("dp4a", "dp4a({a}, {b}, {acc})", (i8, i8), i32, WARP, 4),
)


def _mma(name: str, dtype: DType, depth: int, word: str, lanes: str, more: str) -> Matrix:
    """A register has the steps `word` of k, four lanes have `lanes`, and two registers `more`."""
    return Matrix(
        name=f"mma_{name}",
        text=f"mma_{name}({{acc}}, {{a}}, {{b}})",
        operands=(dtype, dtype),
        result=f32 if dtype.is_float else i32,
        lanes=WARP,
        depth=depth,
        cost=1.5,
        rows=16,
        columns=8,
        a=Fragment(f"{lanes} m0 m1 m2", f"{word} m3 {more}"),
        b=Fragment(f"{lanes} n0 n1 n2", f"{word} {more}"),
        c=Fragment("n1 n2 m0 m1 m2", "n0 m3"),
        can_transpose=dtype.bits == 16,
    )


def _wgmma(dtype: DType, columns: int) -> Matrix:
    further = " ".join(f"n{n}" for n in range(3, columns.bit_length() - 1))
    return Matrix(
        name=f"wgmma_{dtype}/{columns}",
        text=f"wgmma_{dtype}_{columns}<{{transposed}}>({{acc}}, {{a}}, {{b}})",
        operands=(dtype, dtype),
        result=f32,
        lanes=WARPGROUP,
        depth=16,
        rows=64,
        columns=columns,
        a=Fragment("k1 k2 m0 m1 m2 m4 m5", "k0 m3 k3"),
        b=None,
        c=Fragment("n1 n2 m0 m1 m2 m4 m5", f"n0 m3 {further}"),
        can_transpose=True,
    )


_MMA = (
    _mma("f16", f16, 16, "k0", "k1 k2", "k3"),
    _mma("bf16", bf16, 16, "k0", "k1 k2", "k3"),
    _mma("i8", i8, 32, "k0 k1", "k2 k3", "k4"),
)
_TF32 = _mma("tf32", f32, 8, "", "k0 k1", "k2")
_WGMMA = tuple(_wgmma(x, n) for x in (f16, bf16) for n in (16, 32, 64, 128, 256))


@dataclass(frozen=True)
class Target:
    """Everything that generated code depends on."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # that one block may have
    model: str = ""  # the card's name; none for the emulator

    @property
    def architecture(self) -> str:
        """Hopper's own instructions need the suffix, and no later GPU has them."""
        return f"sm_{self.capability}" + "a" * (self.capability == HOPPER)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= HOPPER

    def hardware(self, tf32: bool = False, libraries: tuple[str, ...] = ()) -> Gpu:
        is_hopper = self.capability == HOPPER
        words = re.findall(r"[a-z0-9]+", self.model.lower())
        card = "-".join(x for x in words if x not in ("nvidia", "geforce"))
        name = f"cuda-sm{self.capability}-{card}" if self.model else f"emulated-sm{self.capability}"
        instructions = _LANE + _MMA
        if tf32:
            instructions += (_TF32,)
        if is_hopper:
            instructions += _WGMMA
        return Gpu(
            name=name[:LONGEST_NAME].rstrip("-") + ("-tf32" if tf32 else ""),
            lanes=WARP,
            registers=255,
            threads=self.multiprocessors,
            private_cache=self.shared_bytes,
            instructions=instructions,
            register_file=64 << 10,
            resident_threads=2048,
            issue_width=128,
            vector_bytes=VECTOR_BYTES,
            sector_bytes=32,
            bank_bytes=128,
            most_threads=1024,
            least_asynchronous_copy=4,
            bulk_copies=_TMA if is_hopper else None,
            matrix_loads=_LDMATRIX,
            libraries=libraries,
        )


# An A100, an RTX 4090, an H100 and an RTX 5090, for compiling or emulating with no GPU at hand.
EXAMPLES = {
    target.architecture: target
    for target in (
        Target(80, 108, 163 << 10),
        Target(89, 128, 99 << 10),
        Target(90, 132, 227 << 10),
        Target(120, 170, 99 << 10),
    )
}
