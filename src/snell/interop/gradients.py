"""A compiled function's backward pass is another, which takes the same inputs and then cotangents.

So a framework saves a function's inputs alone. What lies between them and the outputs is computed
again, and kept or not, by the backward function's own plan.
"""

import weakref
from collections.abc import Sequence

from snell import autograd
from snell.ir.dtypes import DType
from snell.tensor.traces import TracedFunction

_known: weakref.WeakKeyDictionary[TracedFunction, dict[object, TracedFunction]]
_known = weakref.WeakKeyDictionary()


def backward(
    compiled: TracedFunction, wanted: Sequence[bool], given: Sequence[DType | None]
) -> TracedFunction:
    """The gradients of the inputs that are wanted, from the outputs that have a cotangent."""
    own, key = _known.setdefault(compiled, {}), (*wanted, *given)
    if key not in own:
        inputs, outputs = list(compiled.inputs), []
        for output, dtype in zip(compiled.outputs, given, strict=True):
            if dtype:
                inputs.append(compiled.graph._argument(len(inputs), output.shape, dtype))
                outputs.append(output)
        of = [x for x, is_wanted in zip(compiled.inputs, wanted, strict=True) if is_wanted]
        grads = autograd.vjp(outputs, of, inputs[len(compiled.inputs) :])
        title = f"the gradient of {compiled.title}"
        own[key] = TracedFunction(title, compiled.graph, inputs, grads, compiled.settings)
    return own[key]
