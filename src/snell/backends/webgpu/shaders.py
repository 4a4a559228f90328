"""Completes a kernel's shader, for the way in which one launch's buffers are bound."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from snell.backends.webgpu.target import Target
from snell.compiler.kernel.kernel import Kernel
from snell.ir.symbolic import Expr

SOURCES = {x.stem: x.read_text("utf-8") for x in Path(__file__).with_name("wgsl").glob("*.wgsl")}
ATOMIC, VECTOR, INSIDE = "atomic<u32>", "vec4u", ""  # besides u32. The last lies in another buffer
_GET = {ATOMIC: "atomicLoad(&{0}[{1}])", VECTOR: "{0}[{1} >> 2][{1} & 3]", INSIDE: "{0}_get({1})"}
_PUT = {ATOMIC: "atomicStore(&{0}[{1}], x);", INSIDE: "{0}_put({1}, x);", "u32": "{0}[{1}] = x;"}
_MIX = {ATOMIC: "atomicAnd(&{0}[{1}], ~mask); atomicOr(&{0}[{1}], x & mask);"}
_MIX[INSIDE] = "{0}_mix({1}, mask, x);"
Groups = Sequence[tuple[Mapping[str, int], int]]
_BUILTINS = "num_subgroups", "subgroup_size", "subgroup_id", "subgroup_invocation_id"


@dataclass(frozen=True)
class Part:
    """A kernel's function, which reaches each buffer through functions that aren't yet written."""

    text: str
    kernel: Kernel = field(compare=False)
    threads: int
    blocks: int
    tasks: Expr
    scratch_bytes: int = 0  # for all its blocks
    vectors: frozenset[str] = frozenset()  # the buffers that it reads 16 bytes at a time,
    mixed: frozenset[str] = frozenset()  # and those of which it writes less than a word

    @property
    def names(self) -> list[str]:
        return [x.name for x in self.kernel.buffers] + ["scratch"] * bool(self.scratch_bytes)

    def writes(self, names: Iterable[str]) -> bool:
        return not {"scratch", *(x.name for x in self.kernel.writes)}.isdisjoint(names)


def accessors(name: str, pieces: list[str], form: str, start: object = 0, words: int = 0) -> str:
    """It starts at some word of the first piece, and each has so many `words`."""

    def each(code: str) -> str:
        at = (f"(w + {start} - {n * words})" if n or start else "w" for n in range(len(pieces)))
        *arms, last = (f"{{ {x} }}" for x in map(code.format, pieces, at))
        return "".join(f"if w < {n * words} {x} else " for n, x in enumerate(arms, 1)) + last

    four = f"{{ return vec4u({', '.join(f'{name}_get(w + {n})' for n in range(4))}); }}"
    functions = {
        "get(w: i32) -> u32": each(f"return {_GET.get(form, '{0}[{1}]')};"),
        "get4(w: i32) -> vec4u": each("return {0}[{1} >> 2];") if form == VECTOR else four,
        "put(w: i32, x: u32)": form in _PUT and each(_PUT[form]),
        "mix(w: i32, mask: u32, x: u32)": form in _MIX and each(_MIX[form]),
    }
    return "\n".join(f"fn {name}_{head} {{ {body} }}" for head, body in functions.items() if body)


def shader(part: Part, groups: Groups, words: int, target: Target) -> tuple[str, list[str]]:
    """And the kind of each binding. A group is the word at which each of some buffers starts in one
    memory, and the count of that memory's pieces."""
    lines, kinds = [part.text], ["uniform", "uniform", "storage"]  # those of kernel.wgsl
    for starts, count in groups:
        # Another thread may be writing the rest of a byte's word.
        writes, is_mixed = part.writes(starts), (part.mixed | {"scratch"}) & starts.keys()
        if is_mixed:
            form = ATOMIC
        else:
            form = VECTOR if part.vectors & starts.keys() and not writes else "u32"
        mode = "read_write" if writes else "read"
        pieces = {n: f"memory_{n}" for n in range(len(kinds), len(kinds) + count)}
        for n, x in pieces.items():
            lines.append(f"@group(0) @binding({n}) var<storage, {mode}> {x}: array<{form}>;")
        kinds += ["storage" if writes else "read-only-storage"] * count
        form = form if writes or form == VECTOR else "constant"
        lines += (accessors(x, [*pieces.values()], form, starts[x], words) for x in starts)
    has = "subgroup" in target.features
    blanks = {"threads": part.threads, "is_software": str(target.is_software).lower()}
    blanks["subgroups"] = ", ".join(f"@builtin({x}) {x}: u32" for x in _BUILTINS) * has
    blanks["number_by_subgroup"] = f"number({', '.join(_BUILTINS)});" * has
    blanks["shuffled"] = "subgroupShuffleXor(x, mask)" if has else "x"
    fixed = Template(SOURCES["main"] + SOURCES["kernel"]).substitute(blanks)
    return "\n".join([*lines, fixed, SOURCES["wide"]]), kinds
