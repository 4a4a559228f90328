"""A block's backward pass is another block. It takes the same inputs, and then cotangents.

So another framework saves a block's inputs alone, and what lies between them and the outputs is
computed again, and kept or not, by the backward block's own plan.
"""

import weakref
from collections.abc import Sequence

from snell import autograd
from snell.ir.dtypes import DType
from snell.tensor.traces import TracedBlock

_known: weakref.WeakKeyDictionary[TracedBlock, dict[object, TracedBlock]]
_known = weakref.WeakKeyDictionary()


def backward(
    block: TracedBlock, wanted: Sequence[bool], given: Sequence[DType | None]
) -> TracedBlock:
    """The gradients of the inputs that are wanted, from the outputs that have a cotangent."""
    own, key = _known.setdefault(block, {}), (*wanted, *given)
    if key not in own:
        inputs, outputs = list(block.inputs), []
        for output, dtype in zip(block.outputs, given, strict=True):
            if dtype:
                inputs.append(block.graph._argument(len(inputs), output.shape, dtype))
                outputs.append(output)
        of = [x for x, is_wanted in zip(block.inputs, wanted, strict=True) if is_wanted]
        grads = autograd.vjp(outputs, of, inputs[len(block.inputs) :])
        title = f"the gradient of {block.title}"
        own[key] = TracedBlock(title, block.graph, inputs, grads, block.settings)
    return own[key]
