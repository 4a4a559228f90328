"""Has transformers build a model whose weights stay in their files.

Its own loader renames, splits, stacks and ties them, and each is read only for as long as an
operator needs its values. So a model of any size can run a few tokens.
"""

import contextlib
import io
import json
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils import _pytree as pytree

from snell import ModelError
from snell.models.stored import Checkpoint, StoredTensor
from snell.models.tracing.rearranging import rearranged, rearranges

# These would have transformers fetch code, or decode weights that snell has decoded already.
_LEFT_OUT = "auto_map", "quantization_config", "fusion_config", "transformers_weights"


class InFile(torch.Tensor):
    """A tensor of PyTorch's that has no memory. All floats are given out as f32."""

    stored: StoredTensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, stored: StoredTensor, dtype: torch.dtype | None = None) -> "InFile":
        own = getattr(torch, stored.dtype.name) if stored.dtype.kind in "iub" else torch.float32
        made: InFile = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=dtype or own)
        made.stored = stored
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"InFile({self.stored.name})"

    def read(self) -> torch.Tensor:
        wanted = torch.empty(0, dtype=self.dtype).numpy().dtype
        return torch.from_numpy(np.require(self.stored, wanted, ["C", "W"]))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def given(change: Any) -> Any:
            return pytree.tree_map_only(InFile, change, (args, kwargs or {}))

        if op._schema.is_mutable and isinstance(args[0], InFile):
            raise ModelError(f"it writes to its weight {args[0].stored.name}")
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        if rearranges(op) and all(isinstance(x, InFile) for x in tensors):
            blanks, options = given(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
            like = op(*blanks, **{key: x for key, x in options.items() if key != "device"})
            in_files, options = given(lambda x: x.stored)
            if (found := rearranged(op, in_files, options, like)) is not None:
                return pytree.tree_map(lambda x, y: InFile(x, y.dtype), found, like)
        values, options = given(InFile.read)
        return op(*values, **options)


def config_of(raw: Mapping[str, Any]) -> Any:
    """Of a class that comes with transformers, and never one from the model's repository."""
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"the model_type {kind!r:.80} isn't in transformers {transformers.__version__}, and "
            "snell never runs code from a model's repository; a newer transformers may have it"
        )
    with TemporaryDirectory() as folder, blamed(f"transformers refuses this config of {kind}"):
        Path(folder, "config.json").write_text(json.dumps(_without_code(raw)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_code(raw: Mapping[str, Any]) -> dict[str, Any]:
    kept = (x for x in raw.items() if x[0] not in _LEFT_OUT and "_implementation" not in x[0])
    return {key: _without_code(x) if isinstance(x, dict) else x for key, x in kept}


def load(kind: Any, config: Any, stored: Checkpoint) -> Any:
    """A model of the class `kind`, whose attention is its own plain formula."""
    tensors = {name: InFile(x) for name, x in stored.tensors.items()}
    with blamed(f"transformers can't load this checkpoint as a {kind.__name__}"):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            use_kernels=False,  # which would come from the Hub
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
        )
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"{name} has shape {tuple(found)}, but config.json calls for {tuple(wanted)}"
        )
    for name in report["missing_keys"]:  # transformers has filled it with random numbers
        model.get_parameter_or_buffer(name).lacking = name
    for module in model.modules():
        if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
            own._experts_implementation = "batched_mm"  # which has no loop over the experts
    return model.requires_grad_(False)


@contextlib.contextmanager
def blamed(problem: str) -> Iterator[None]:
    """Quietens transformers, and turns whatever it raises into an error that names its line."""
    bars: Any = transformers.logging
    level, had_bars = logging.root.manager.disable, bars.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    bars.disable_progress_bar()
    try:  # PyTorch prints what it has of a graph that it can't finish
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except MemoryError:
        raise
    except Exception as error:  # a model's code may raise anything
        cause = error.__cause__ if isinstance(error, ModelError) and error.__cause__ else error
        text = str(cause).strip()
        if "\n  at " not in text:
            text = text.partition("\n")[0][:400] + _line(cause)
        raise ModelError(f"{problem}: {text}") from error
    finally:
        logging.disable(level)
        if had_bars:
            bars.enable_progress_bar()


def _line(error: BaseException) -> str:
    """The innermost one of the model's, or else of transformers'."""
    frames, root = traceback.extract_tb(error.__traceback__), Path(transformers.__file__).parent
    for folder in (root / "models", root):
        for frame in reversed(frames):
            if Path(frame.filename).is_relative_to(folder):
                return f"\n  at {frame.filename}:{frame.lineno}, in {frame.name}"
    return ""
