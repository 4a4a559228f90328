"""What a library shows its users: a C header, or a JavaScript module."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

import snell
from snell.errors import ArgumentError
from snell.ir.dtypes import DType
from snell.ir.graph import Function, Node, Op
from snell.ir.symbolic import Atom, Compound, Expr, Var
from snell.library import names
from snell.library.platforms import Platform

TEMPLATES = Path(__file__).with_name("templates")
OWN_FUNCTIONS = "open", "close", "error", "reset", "instructions"
OWN_CONSTANTS = "SUCCESS", "BAD_ARGUMENT", "BAD_VALUES", "OUT_OF_MEMORY"
_C_TYPES = {"bool": "bool", "f16": "uint16_t", "bf16": "uint16_t", "f32": "float", "f64": "double"}


class Port(NamedTuple):
    name: str
    node: Node
    is_output: bool

    @property
    def title(self) -> str:
        return f"{'output' if self.is_output else 'input'} {self.name!r}"


def ports(function: Function) -> list[Port]:
    """In the order of a call's arguments."""
    found = [Port(x.name, x, False) for x in function.sources(Op.INPUT)]
    found += [Port(name, x, True) for name, x in function.outputs.items()]
    for port in (x for x in found if x.node.dtype.is_field):
        raise ArgumentError(f"{port.title} is {port.node.dtype}, which a library can't pass")
    return found


def _c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype.name, f"{dtype.kind}{dtype.bits}_t")


def _formula(size: Expr, dims: Mapping[Var, str]) -> str:
    def atom(x: Atom) -> str:
        if isinstance(x, Var):
            return dims[x]
        assert isinstance(x, Compound)
        a, b = (_formula(y, dims) for y in (x.a, x.b))
        return (
            f"{x.op}({a}, {b})"
            if x.op.isalpha()
            else f"{'floor_div' if x.op == '//' else 'mod'}({a}, {b})"
        )

    return size.format(atom)


def _entry(library: str, entry: str, own: str, function: Function) -> dict[str, Any]:
    """Each parameter has a prefix, so that none is a keyword or a macro."""
    given = ports(function)
    wanted = [f"dim_{x.name}" for x in function.dims]
    wanted += [f"{'out' if x.is_output else 'in'}_{x.name}" for x in given]
    parameters = names.distinct(map(names.identifier, wanted), [library])
    dims = dict(zip(function.dims, parameters, strict=False))
    arrays = parameters[len(dims) :]
    declared = [f"{library} *handle", *(f"int64_t {x}" for x in dims.values())]
    rows = [(own, f'"{dim.name}", from {dim.lo} to {dim.hi}') for dim, own in dims.items()]
    for port, parameter in zip(given, arrays, strict=True):
        dtype, shape = port.node.dtype, ", ".join(_formula(x, dims) for x in port.node.shape)
        declared.append(f"{'const ' * (not port.is_output)}{_c_type(dtype)} *{parameter}")
        rows.append((parameter, f'"{port.name}", {dtype}[{shape}]'))
    width = max((len(x) for x, _ in rows), default=0)
    return {
        "title": f'"{names.in_comment(entry)}"',
        "function": f"{library}_{own}",
        "parameters": declared,
        "dims": list(dims.values()),
        "ports": arrays,
        "rows": [f"{x:{width}}  " + names.in_comment(text).replace('\\"', '"') for x, text in rows],
    }


def c_files(
    name: str, functions: Mapping[str, Function], platform: Platform, sets: Sequence[str]
) -> tuple[str, str]:
    """The header, and the source of its functions."""
    wanted = (names.identifier(x) or "entry" for x in functions)
    own = names.distinct(wanted, [*OWN_FUNCTIONS, *OWN_CONSTANTS])
    entries = [_entry(name, x, y, functions[x]) for x, y in zip(functions, own, strict=True)]
    loader = jinja2.FileSystemLoader(TEMPLATES)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    fields = {"name": name, "entries": entries, "platform": platform, "sets": sets}
    header, source = (templates.get_template(f"{x}.jinja") for x in ("header.h", "interface.c"))
    return header.render(fields, version=snell.__version__), source.render(fields)


def _terms(size: Expr, dims: Sequence[Var]) -> list[Any]:
    def factor(x: Atom) -> Any:
        return (
            [x.op, _terms(x.a, dims), _terms(x.b, dims)]
            if isinstance(x, Compound)
            else dims.index(x)
        )

    return [[scale, *map(factor, monomial)] for monomial, scale in size.terms.items()]


def _sources(function: Function) -> list[dict[str, int]]:
    """For each dim that can have one, a size of an input in which it is the only one left."""
    found: dict[Var, dict[str, int]] = {}
    inputs = list(enumerate(function.sources(Op.INPUT)))
    for _ in function.dims:
        for number, axis, size in ((n, k, x) for n, y in inputs for k, x in enumerate(y.shape)):
            left = size.leaves.difference(found)
            if len(left) == 1 and size.stride(dim := min(left)):
                found[dim] = {"dim": function.dims.index(dim), "input": number, "axis": axis}
    return list(found.values())


def javascript(name: str, functions: Mapping[str, Function]) -> str:
    entries = []
    methods = names.distinct(functions, ["reset", "then"])  # with the last, it would be a promise
    for method, function in zip(methods, functions.values(), strict=True):
        entry: dict[str, Any] = {"method": method, "inputs": [], "outputs": []}
        entry["dims"] = [{"name": x.name, "min": x.lo, "max": x.hi} for x in function.dims]
        for port in ports(function):
            shape = [_terms(size, function.dims) for size in port.node.shape]
            described = {"name": port.name, "dtype": port.node.dtype.name, "shape": shape}
            entry["outputs" if port.is_output else "inputs"].append(described)
        entries.append(entry | {"sources": _sources(function)})
    text = (TEMPLATES / "module.mjs").read_text(encoding="utf-8").replace("NAME", name)
    return text.replace('"{{ program }}"', json.dumps({"name": name, "entries": entries}))
