"""The steps that lead from a program as it was written to the kernels that it runs."""

from collections.abc import Iterable, Iterator, Sequence

from snell.compiler.algebra import forms
from snell.explain.findings import KernelReport, RegionReport, Step
from snell.explain.units import counted

# In the order of the compiler's stages. A rule's own name may go on with its sizes.
_RIVAL = "a graph that is derived from the one as written, and gives the same values"
_BEFORE_FUSION = {
    "exchange": "nested sums are taken in a cheaper order",
    "factor": "an operand that several terms share is multiplied once",
    **forms.SUMMARIES,
    "bilinear": "tiles of a sliding sum are evaluated at a few points, which takes fewer products",
    "blocks": "the whole blocks under a triangle add up to a state, which is carried along",
}
_AFTER_FUSION = {
    "join": "kernels that share an operand become one, which reads it once",
    "skip_blocks": "a summary of the mask says which blocks have nothing in them",
    "split_k": "a long reduction is cut into parts that run side by side",
    "tally": "a count of equal keys is kept in a table",
    "repack": "an operand is copied into a better order, once for all tasks",
}


def derivation(
    kernels: Sequence[KernelReport], regions: Sequence[RegionReport], rivals: Iterable[str]
) -> tuple[Step, ...]:
    """`rivals` has the labels of those that were chosen."""
    everywhere = tuple(kernel.name for kernel in kernels)
    primitives = sum(bool(x.kernels) for region in regions for x in region.primitives)
    fused = f"{counted(primitives, 'primitive')} run in {counted(len(kernels), 'kernel')}"
    rewrites = dict.fromkeys(step.split()[0] for kernel in kernels for step in kernel.steps)
    return (
        *_applied(dict.fromkeys(rivals, _RIVAL), kernels),
        *_applied(_BEFORE_FUSION, kernels),
        Step("fuse", fused, everywhere),
        *_applied(_AFTER_FUSION, kernels),
        Step("schedule", ", ".join(rewrites) or "the naive loops are kept", everywhere),
    )


def _applied(summaries: dict[str, str], kernels: Sequence[KernelReport]) -> Iterator[Step]:
    rules = sorted({rule for kernel in kernels for rule in kernel.rules})
    for name, summary in summaries.items():
        for rule in (x for x in rules if name in (x, x.split()[0])):
            yield Step(rule, summary, tuple(x.name for x in kernels if rule in x.rules))
