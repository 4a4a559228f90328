"""From a model's name to a compiled model, refusing as early as it can what won't work."""

import os
from dataclasses import replace
from pathlib import Path

from snell import ArgumentError, ModelError
from snell.llm.drafting.drafters import AUTO, NONE, Drafter, require_same_tokens
from snell.llm.engine import Engine
from snell.llm.model import LanguageModel
from snell.llm.sources.exported import Exported
from snell.llm.sources.folder import Folder
from snell.llm.sources.source import Source
from snell.llm.text.chat_template import given_template
from snell.models import adapters, families
from snell.models.config import SettingError
from snell.models.files import Files, refuse_pointer
from snell.models.step import KV_DTYPES
from snell.models.weights import require_quant


def is_saved(path: Path) -> bool:
    """Whether a file is meant as a `.snell` file."""
    with path.open("rb") as file:
        return b"snell program" in file.read(64) or path.suffix.lower() == ".snell"


def find(
    model: str,
    quant: str = "auto",
    context: int | None = None,
    kv_dtype: str | None = None,
    device: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | None = None,
) -> Source:
    """A PEFT adapter stands for the model that it names, with itself as `lora`."""
    template = None if chat_template is None else given_template(chat_template)
    _require_formats(quant, kv_dtype)
    files, adapter = Files(model), None if lora is None else Files(lora)
    if adapters.is_adapter(files):
        if adapter:
            raise ArgumentError(f"{model} is an adapter itself, so it can't take another")
        files, adapter = adapters.base_model(files), files
    source = _source(files, quant, context, kv_dtype, device)
    if adapter:
        source.adapt(adapter)
    if template is not None:
        source.tokenizer = replace(source.tokenizer, template=template)
    return source


def _require_formats(quant: str, kv_dtype: str | None) -> None:
    require_quant(quant)
    if kv_dtype is not None and kv_dtype not in KV_DTYPES:
        raise ArgumentError(
            f"the KV cache's dtype is one of {', '.join(KV_DTYPES)}, not {kv_dtype!r}"
        )


def _source(
    files: Files, quant: str, context: int | None, kv_dtype: str | None, device: str | None
) -> Source:
    form = quant, context, kv_dtype, device
    if files.single is None:
        return _folder(files, *form)
    refuse_pointer(path := files.shard(files.single))
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        from snell.llm.sources.gguf_source import Gguf

        return Gguf(files, *form)
    if is_saved(path):
        return Exported(path, *form)
    raise ModelError(
        f"{files.model} is neither GGUF nor from `snell export`; for safetensors, give the folder"
    )


def _folder(
    files: Files, quant: str, context: int | None, kv_dtype: str | None, device: str | None
) -> Folder:
    raw, form = files.json("config.json", required=True), (quant, context, kv_dtype, device)
    if not isinstance(kind := raw.get("model_type"), str):
        raise ModelError(f"config.json needs a name for model_type, and has {kind!r:.80}")
    why = f"the model_type {kind!r:.80} has no family"
    if family := families.FAMILIES.get(kind):
        try:
            return Folder(files, families.parse(raw), *form)
        except SettingError as error:
            if not family.may_be_traced:
                raise
            why = str(error)
    from snell.llm.sources.traced_folder import TracedFolder, traced

    return TracedFolder(files, traced(files, raw, why), *form)


def drafter(source: Source, draft: str) -> Drafter | None:
    """A draft model that is a checkpoint takes the `quant` of the model that it drafts for."""
    if draft in (AUTO, NONE):
        return Drafter() if draft == AUTO else None
    if source.draft_rows == 1:
        raise ArgumentError(
            f"{source.name} takes one token at a time, so {draft} can't draft for it: "
            "export it again, with a --max-batch above 1"
        )
    try:
        found = find(draft, device=source.device)
    except ModelError as error:
        raise ModelError(f"{draft} can't be the draft model: {error}") from None
    require_same_tokens(source, found)
    quant = source.quant if isinstance(found, Folder) else "auto"
    own = find(draft, quant, min(found.context, source.context), device=source.device)
    if source.capacity.batch == 1:
        return Drafter(own)
    if isinstance(own, Exported):
        return Drafter(own.shared())
    return Drafter(own.shared(source.capacity.cache_tokens, source.capacity.batch))


def compiled(
    source: Source, budget: float | None, threads: int | None, draft: str = NONE
) -> LanguageModel:
    """A draft model isn't searched: `snell tune` does that as for any other."""
    _ = source.defaults, source.tokenizer  # so that they fail before any weights are fetched
    chosen = drafter(source, draft)
    seeing = source.with_pictures(budget, threads)
    running = chosen.drafted(seeing) if chosen else seeing
    program = running.program(running.entries, budget, threads)
    drafting = chosen.started(running, program, threads) if chosen else None
    engine = Engine(program, running.capacity, source.variant, source.rereads, drafting)
    return LanguageModel(source.context, source.vocabulary, engine, source, threads)


def load(
    model: str | os.PathLike[str],
    *,
    quant: str = "auto",
    context: int | None = None,
    kv_dtype: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] = AUTO,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
) -> LanguageModel:
    """`model` and the options are those of `snell generate`."""
    if not isinstance(draft, str | os.PathLike):
        raise ArgumentError(f"draft is {AUTO!r}, {NONE!r} or a model, not {draft!r}")
    adapter = None if lora is None else os.fspath(lora)
    source = find(os.fspath(model), quant, context, kv_dtype, device, chat_template, adapter)
    return compiled(source, budget, threads, os.fspath(draft))
