"""Reads the files in which sentence-transformers says how a model is to be used."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from snell import ModelError
from snell.models.files import Files
from snell.tasks import jobs
from snell.tasks.jobs import MODULES, SETTINGS, Job
from snell.tasks.texts import heads
from snell.tasks.texts.heads import Layer, Pooling
from snell.tasks.traced import CLASSES, FEATURES, NEXT_TOKEN, Reading

_T = TypeVar("_T")
_OLD_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_OUTPUTS = {FEATURES: "last_hidden_state", CLASSES: "logits", NEXT_TOKEN: "logits"}
_POOLED = "sentence_embedding"
# Of the keywords that a model may give its tokenizer, those that change a text's tokens.
_TOKENIZER_OPTIONS = {"add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case"}
_TOKENIZER_OPTIONS |= {"model_max_length", "split_special_tokens", "truncation_side"}


@dataclass(frozen=True)
class Chat:
    """How a text is put through the chat template, if the tokenizer has one."""

    has_parts: bool  # whether a message's content is a list of parts, and else a string
    variables: Mapping[str, Any]


@dataclass(frozen=True)
class Modules:
    files: Files  # the transformer's
    config: dict[str, Any]
    reading: Reading
    tokenizer_options: Mapping[str, Any] = field(default_factory=dict)
    lowers_case: bool = False
    chat: Chat | None = None
    pooling: Pooling | None = None
    layers: tuple[Layer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    dimensions: int | None = None


class _Subfolder(Files):
    def __init__(self, whole: Files, name: str) -> None:
        steps = PurePosixPath(name)
        if steps.is_absolute() or ".." in steps.parts or set(name) & set("\\:\0"):
            raise ModelError(f"{whole.model} refers to {name!r}, which is outside its own folder")
        vars(self).update(vars(whole))
        self.whole, self.steps = whole, steps
        self.model, self.folder = f"{whole.model}/{steps}", whole.folder / steps

    def find(self, name: str) -> Path | None:
        return self.whole.find(str(self.steps / name))


def read(files: Files, job: Job) -> Modules:
    """Without one of its files a model would still give vectors, but the wrong ones."""
    text = files.text(MODULES)
    modules = _usual(files, job) if text is None else _stated(files, text)
    for name in sorted(files.missed):
        raise ModelError(f"{files.model} can't run without its {name}, which isn't cached")
    return modules


def _stated(files: Files, text: str) -> Modules:
    (first, folder), *rest = _listed(files, text)
    if first != "Transformer":
        raise ModelError(f"{files.model} starts with a module {first}, and not a Transformer")
    modules = _transformer(folder)
    for kind, folder in rest:
        modules = _followed(modules, kind, folder)
    if modules.reading.task == FEATURES and not modules.pooling:
        raise ModelError(f"{files.model} has no Pooling module, so it gives a vector a token")
    if modules.reading.task == NEXT_TOKEN and not modules.reading.answers:
        raise ModelError(f"{files.model} has no LogitScore module, so it gives no score")
    settings = _Settings(files.json(SETTINGS), f"{SETTINGS} of {files.model}")
    prompts = {name: str(x or "") for name, x in settings.get("prompts", dict, {}).items()}
    default = settings.get("default_prompt_name", str, None)
    if default is not None and default not in prompts:
        raise ModelError(f"the default prompt of {files.model} is {default!r}, which it lacks")
    dimensions = settings.count("truncate_dim")
    return replace(modules, prompts=prompts, default_prompt=default, dimensions=dimensions)


def _usual(files: Files, job: Job) -> Modules:
    """What sentence-transformers makes of a plain checkpoint."""
    config = files.json("config.json", required=True)
    if job is Job.RERANK:
        return Modules(files, config, Reading(CLASSES))
    is_causal = jobs.architecture(files).endswith("ForCausalLM") and config.get("is_causal", True)
    pooling = Pooling(("lasttoken" if is_causal else "mean",))
    return Modules(files, config, Reading(FEATURES), chat=Chat(False, {}), pooling=pooling)


def _listed(files: Files, text: str) -> list[tuple[str, Files]]:
    """The name of each module's class, and its folder."""
    try:
        listed = [(str(x["type"]), str(x["path"])) for x in json.loads(text)]
    except (ValueError, TypeError, KeyError):
        listed = []
    if not listed:
        raise ModelError(f"{MODULES} of {files.model} must list modules, each with a type and path")
    for kind, _ in listed:
        if not kind.startswith("sentence_transformers."):
            raise ModelError(
                f"{files.model} has a module of its own, {kind:.80}, and snell never runs code "
                "from a model's repository"
            )
    return [
        (x.rpartition(".")[2], _Subfolder(files, path) if path else files) for x, path in listed
    ]


@dataclass(frozen=True)
class _Settings:
    """A JSON object whose values are checked as they are read."""

    values: Mapping[str, Any]
    where: str

    def get(self, key: str, kind: type, default: _T) -> Any | _T:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise ModelError(f"{key} in {self.where} must be a {kind.__name__}, not {value!r:.80}")
        return value

    def count(self, key: str) -> int | None:
        value: int | None = self.get(key, int, None)
        if value is not None and value < 1:
            raise ModelError(f"{key} in {self.where} must be at least 1, not {value}")
        return value

    def part(self, *keys: str) -> "_Settings":
        """The object under the first of these keys that has one."""
        found = (self.get(key, dict, None) for key in keys)
        return _Settings(next((x for x in found if x is not None), {}), self.where)


def _transformer(files: Files) -> Modules:
    names = [f"sentence_{family}_config.json" for family in _OLD_FAMILIES]
    name = next((x for x in names if files.json(x)), names[0])
    own = _Settings(files.json(name), f"{name} of {files.model}")
    task, modalities = own.get("transformer_task", str, FEATURES), own.part("modality_config")
    message = modalities.part("message")
    entry = message if message.values else modalities.part("text")
    output = entry.values.get("method_output_name", _OUTPUTS.get(task))
    if task not in _OUTPUTS or (entry.get("method", str, "forward"), output) != (
        "forward",
        _OUTPUTS[task],
    ):
        raise ModelError(f"{own.where} asks for {output} of {task}, which isn't supported")
    processing, chat = own.part("processing_kwargs"), None
    if message.values:
        chat = Chat(
            message.values.get("format") == "structured", processing.part("chat_template").values
        )
    given = own.part("tokenizer_args", "processor_kwargs")
    longest = processing.part("text").count("max_length") or given.count("model_max_length")
    changes = own.part("config_args", "config_kwargs").values
    return Modules(
        files=files,
        config=files.json("config.json", required=True) | dict(changes),
        reading=Reading(task, longest or own.count("max_seq_length")),
        tokenizer_options={x: y for x, y in given.values.items() if x in _TOKENIZER_OPTIONS},
        lowers_case=own.get("do_lower_case", bool, False),
        chat=chat,
    )


def _followed(modules: Modules, kind: str, files: Files) -> Modules:
    """With one more module at its end."""
    task, config = modules.reading.task, files.json("config.json")
    if kind == "Dropout":
        return modules
    if kind == "Pooling" and task == FEATURES and not modules.pooling:
        return replace(modules, pooling=heads.pooling(files))
    if kind == "LogitScore" and task == NEXT_TOKEN:
        own = _Settings(config, f"config.json of {files.model}")
        found = own.get("true_token_id", int, None), own.get("false_token_id", int, None)
        answers = tuple(x for x in found if x is not None)
        layers = (lambda x: x[:, :1] - x[:, 1:].sum(-1, keepdims=True),)
        return replace(modules, reading=replace(modules.reading, answers=answers), layers=layers)
    if kind not in heads.LAYERS:
        raise ModelError(f"{files.model} is a module {kind}, which isn't supported there")
    if not modules.pooling or config.get("module_input_name", _POOLED) not in (_POOLED, "scores"):
        raise ModelError(f"{files.model} is a {kind} of each token, which isn't supported")
    return replace(modules, layers=(*modules.layers, heads.LAYERS[kind](files, config)))
