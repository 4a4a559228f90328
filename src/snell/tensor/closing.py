"""From traced nodes to a function: only what is needed, in order, with repeated work shared."""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from snell.compiler.graph.rematerialise import rematerialise
from snell.ir.bodies import Body
from snell.ir.graph import CONTROL, ELEMENTWISE, SOURCES, Function, Node, Op, needed
from snell.ir.symbolic import Expr, Var


def ancestry(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The roots and all that they are made from, as far as what is `given`, oldest first."""
    pending = list(roots)
    live = set(pending)
    while pending:
        node = pending.pop()
        for arg in node.args if node not in given else ():
            if arg not in live:
                live.add(arg)
                pending.append(arg)
    return sorted(live, key=lambda node: node.serial)


def distinct(
    ordered: Sequence[Node], roots: Iterable[Node], given: Mapping[Node, Node] = {}
) -> dict[Node, Node]:
    """A node for each that the roots need, and the same one for all that do the same work.

    What is `given` isn't among the `ordered` nodes.
    A loop or a branch loses the results that nothing reads, and the work that only those need.
    """
    slim = _without_dead_results(ordered, roots) if any(x.op in CONTROL for x in ordered) else None
    new, found = dict(given), dict[object, Node]()
    for old in ordered if slim is None else slim:
        node = slim[old] if slim else old
        args = tuple([new[arg] for arg in node.args])
        attrs = node.name if node.op in SOURCES else repr(node.attrs)  # 0.0 isn't -0.0
        key = node.op, args, node.op in ELEMENTWISE or node.shape, node.dtype, attrs
        new[old] = found.get(key) or found.setdefault(key, node.taking(args))
    return new


def in_phases(
    function: Function, new: Mapping[Node, Node], marks: Sequence[int], pressure: int = 1
) -> Function:
    """`marks` has the serial at which each phase but the first begins."""
    if not marks:
        return function
    phases = {new[x]: bisect.bisect(marks, x.serial) for x in reversed(list(new))}
    return rematerialise(function, phases.__getitem__, pressure)


def dims_of(nodes: Iterable[Node]) -> set[Var]:
    sizes, found = set[Expr](), set[Var]()
    for node in nodes:
        sizes.update(x for x in (*node.shape, *node.attrs[:2]) if isinstance(x, Expr))
        found.update(*(dims_of(body.nodes) for body in node.bodies))
    return found.union(*(size.leaves for size in sizes))


def body(
    params: Sequence[Node],
    outputs: Sequence[Node],
    checks: Sequence[Node] = (),
    marks: Sequence[int] = (),
) -> Body:
    """The function from some nodes to others, which depend on nothing else but constants."""
    inputs = {x: Node(Op.INPUT, (), x.shape, x.dtype, (str(n),)) for n, x in enumerate(params)}
    roots = [*outputs, *checks]
    ordered = ancestry(roots, inputs)
    slim = distinct([x for x in ordered if x not in inputs], roots, inputs)
    named = {str(n): slim[x] for n, x in enumerate(outputs)}
    function = Function(tuple(dict.fromkeys(slim.values())), named, {})
    later = [mark for mark in marks if ordered and mark < ordered[-1].serial]
    # The inputs come first, however late their nodes were made.
    ages = {inputs.get(x, x): own for x, own in slim.items()}
    function = in_phases(function, ages, later)
    return Body(function.nodes, function.outputs, {})


class _Narrowed(NamedTuple):
    control: Node
    places: dict[int, int]  # the new one of each result that is kept


def _without_dead_results(ordered: Sequence[Node], roots: Iterable[Node]) -> dict[Node, Node]:
    """What stands for each node that is still needed. Its arguments are among the old nodes."""
    live, read = set(roots), defaultdict[Node, set[int]](set)
    narrowed: dict[Node, _Narrowed] = {}
    for node in (x for x in reversed(ordered) if x in live):
        if node.op is Op.RESULT:
            read[node.args[0]].add(node.attrs[0])
        if node.op in CONTROL:
            narrowed[node] = _narrowed(node, read[node])
        live.update((narrowed[node].control if node in narrowed else node).args)
    found = {}
    for node in (x for x in ordered if x in live):
        if node.op is Op.RESULT:
            found[node] = replace(node, attrs=(narrowed[node.args[0]].places[node.attrs[0]],))
        else:
            found[node] = narrowed[node].control if node in narrowed else node
    return found


def _narrowed(control: Node, read: set[int]) -> _Narrowed:
    """A carry stays if its result is read, or if the body needs it for something that stays."""
    bodies = control.bodies
    is_branch = control.op is Op.COND
    carried = (
        control.attrs[1] if control.op is Op.LOOP else len(bodies[0].outputs) * (not is_branch)
    )
    kept = read | ({0} if control.op is Op.WHILE else set())
    while True:
        cores = [_core(x, sorted(kept)) for x in bodies]
        used = {n for _, own in cores for n in own}
        carries = {n for n in used if n < carried}
        if carries <= kept:
            break
        kept |= carries
    taken = sorted(used | {n for n in kept if n < carried})
    bodies = [_taking(core, taken) for core, _ in cores]
    args = [*control.args[:is_branch], *(control.args[n + is_branch] for n in taken)]
    attrs = control.attrs[: -len(bodies)]
    if control.op is Op.LOOP:
        length, _, sliced, is_reversed = attrs
        carried, before_rest = (sum(n < end for n in taken) for end in (carried, carried + sliced))
        attrs = length, carried, before_rest - carried, is_reversed
    slim = replace(control, args=tuple(args), attrs=(*attrs, *bodies))
    return _Narrowed(slim, {old: new for new, old in enumerate(sorted(kept))})


def _core(whole: Function, places: Sequence[int]) -> tuple[Function, list[int]]:
    """The body with only these outputs, and the places of the inputs that it then reads."""
    outputs = [list(whole.outputs.values())[n] for n in places]
    inputs, roots = whole.sources(Op.INPUT), [*outputs, *whole.checks]
    new = distinct(needed(whole.nodes, roots), roots)
    nodes = tuple(dict.fromkeys([*inputs, *new.values()]))
    core = Function(nodes, {str(n): new[x] for n, x in enumerate(outputs)}, {})
    return core, [n for n, x in enumerate(inputs) if x in new]


def _taking(core: Function, places: Sequence[int]) -> Body:
    dropped = {x for n, x in enumerate(core.sources(Op.INPUT)) if n not in places}
    return Body(tuple(x for x in core.nodes if x not in dropped), core.outputs, {})
