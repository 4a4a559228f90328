"""`torch.compile(model, backend="snell")`. PyTorch finds this through an entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame

from snell.errors import ArgumentError, FallbackWarning
from snell.interop.torch import placeholders, steps, tables, tracing
from snell.interop.torch.aliases import guarded
from snell.interop.torch.options import Options
from snell.interop.torch.partition import partition
from snell.interop.torch.placeholders import Placeholders
from snell.interop.torch.saved import partition_joint
from snell.interop.torch.translate import RefusalError


def snell(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] = {},
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` is Inductor's, and changes nothing: the budget says how long to search."""
    chosen, named = Options.parse(options), set[str]()

    def refused(refusal: RefusalError) -> None:
        if not chosen.fallback:
            raise refusal
        if refusal.name not in named:
            named.add(refusal.name)
            warnings.warn(f"{refusal}\nIt runs in PyTorch instead.", FallbackWarning, stacklevel=1)

    def compiler(is_inference: bool) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
            if chosen.quant and not is_inference:
                raise ArgumentError(
                    f"quant={chosen.quant!r} is for inference, not training: this call needs "
                    "gradients, so make it under torch.no_grad()"
                )
            if is_inference:
                known = Placeholders.in_inference(graph.graph, passed, chosen.freeze)
            else:
                known = Placeholders.in_training(graph.graph)
            return make_boxed_func(partition(graph, chosen, known, refused).forward)

        return compile_graph

    steps.retrace_for_any_size(module)
    passed = placeholders.passed(module)
    tracing.rewrite(module)
    as_in_eager = tracing.AsInEager(chosen.fallback)
    with as_in_eager:
        compiled: Callable[..., Any] = aot_autograd(
            inference_compiler=compiler(True),
            fw_compiler=compiler(False),
            decompositions=tables.decompositions(),
            partition_fn=partial(partition_joint, may_fall_back=chosen.fallback),
        )(module, example_inputs)
    if as_in_eager.restrided and (reader := _stride_reader(module)):
        cause = f"the strides that Dynamo gives {as_in_eager.restrided[0]} aren't eager's"
        refused(RefusalError(reader, cause))
        raise SkipFrame(cause)
    return guarded(compiled, module, example_inputs, refused)


def _stride_reader(module: fx.GraphModule) -> fx.Node | None:
    """An `as_strided` whose arguments Dynamo may have worked out from its own idea of strides."""
    if not any(
        "stride" in code.co_names for code in torch._guards.TracingContext.get().traced_code
    ):
        return None
    parts = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    calls = (node for part in parts for node in part.graph.nodes if node.op.startswith("call"))
    return next((x for x in calls if "as_strided" in str(x.target)), None)
