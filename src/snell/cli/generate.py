"""`snell generate` and `snell chat`."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from snell import ArgumentError
from snell.cli import reading
from snell.cli.conversation import Conversation, stream, unlimited
from snell.cli.options import (
    Budget,
    ChatTemplate,
    Context,
    Device,
    Draft,
    IgnoreSettings,
    Json,
    KvDtype,
    Model,
    Quant,
    Threads,
    load,
)
from snell.cli.reading import PATIENCE, STDIN
from snell.llm import Generation, asking, room
from snell.llm.asking import Options
from snell.llm.decoding.settings import Sampling
from snell.llm.loading import find
from snell.llm.sampling import Sampler
from snell.llm.sources.source import Source
from snell.llm.text import small_files

USUAL_MAX_TOKENS = 512  # of `generate`, for a model that sets no limit

_OWN = "By default, the model's own."
System = Annotated[
    str | None, typer.Option("--system", "--system-prompt", metavar="TEXT", help="A system prompt.")
]
SystemFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Or read it from here.")]
MaxTokens = Annotated[
    int | None,
    typer.Option(
        "--max-tokens", "-n", min=-1, help="Stop after so many new tokens; -1 is no limit."
    ),
]
Temperature = Annotated[
    float | None, typer.Option("--temperature", "--temp", help=f"0 is greedy. {_OWN}")
]
TopK = Annotated[int | None, typer.Option(help=f"Keep the k likeliest tokens; 0 is all. {_OWN}")]
TopP = Annotated[
    float | None, typer.Option(help=f"Keep the fewest whose probabilities reach p. {_OWN}")
]
MinP = Annotated[
    float | None, typer.Option(help=f"Keep those with this share of the best's probability. {_OWN}")
]
Penalty = Annotated[
    float | None,
    typer.Option(
        "--repetition-penalty",
        "--repeat-penalty",
        help=f"Divides the logits of earlier tokens; 1 is none. {_OWN}",
    ),
]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may be repeated.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Think = Annotated[
    bool | None,
    typer.Option("--think/--no-think", help=f"Whether a reasoning model thinks first. {_OWN}"),
]
JsonSchema = Annotated[
    str | None,
    typer.Option(
        "--json-schema",
        "--json-schema-file",
        metavar="JSON|FILE",
        help="Hold the answer to this JSON schema.",
    ),
]
Regex = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="Hold the answer to this regular expression.")
]
GrammarFile = Annotated[
    Path | None,
    typer.Option(
        "--grammar",
        "--grammar-file",
        metavar="FILE",
        help="Hold the answer to this grammar, in GBNF or Lark.",
    ),
]


def _options(given: dict[str, Any]) -> Options:
    """From a command's arguments. A value that is out of range is refused before any download."""
    options = {x: given[x] for x in Options.__annotations__ if given[x] not in (None, [])}
    sampling = {name: x for name, x in options.items() if hasattr(Sampling, name)}
    Sampler(Sampling(**sampling), given["seed"])
    # A file is read once, since it may be a pipe.
    if "grammar" in options:
        options["grammar"] = small_files.read(options["grammar"], "the grammar")
    if not options.get("json_schema", "{").lstrip().startswith("{"):
        options["json_schema"] = small_files.read(options["json_schema"], "the schema")
    return cast(Options, options | {"max_tokens": unlimited(given["max_tokens"])})


def _file(words: str | None, path: Path | None, option: str) -> Iterator[str] | None:
    """The pieces of the file, if one is given in place of the words."""
    if path is None:
        return None
    if words is not None:
        raise ArgumentError(f"give --{option} or --{option}-file, not both")
    return reading.pieces(path)


def _text(source: Source, pieces: Iterator[str], path: Path | None, what: str) -> str:
    """The line break that ends a file is the editor's, and not part of the text."""
    text = room.joined(source.tokenizer, pieces, source.context, what).removesuffix("\n")
    if not text and path != STDIN:
        raise ArgumentError(f"{path} is empty")
    return text


def _is_input_coming() -> bool:
    """Whether to read standard input although there is a prompt. A pipe that is silent may be a
    slow command's output, or one that a caller left open and will never write to."""
    if reading.is_ready(PATIENCE):
        return True
    if reading.is_in_pipeline():
        print("snell: waiting for the text that is piped in", file=sys.stderr)
        return True
    print(
        f"snell: nothing was piped in within {PATIENCE} s, so the prompt is used alone. "
        f"Give --prompt-file - to wait longer, or <{os.devnull} not to wait",
        file=sys.stderr,
    )
    return False


def _require_no_late_input() -> None:
    if reading.is_ready(0) and os.read(0, 1):
        raise ArgumentError(
            "text was piped in too late, and the answer takes no account of it; "
            "give --prompt-file - to wait for it"
        )


def _as_json(answer: Generation) -> str:
    found: dict[str, Any] = {"text": "".join(answer)}
    if answer.reasoning_content:
        found["reasoning_content"] = answer.reasoning_content
    fields = "prompt_token_ids", "token_ids", "finish_reason"
    return json.dumps(found | {x: getattr(answer, x) for x in fields})


def generate(
    model: Model,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT]...",
            help="What to ask, or with --raw, what to continue. Piped text goes before it.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="The prompt, as an option.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        typer.Option("--prompt-file", "--file", "-f", metavar="FILE", help="Or read it from here."),
    ] = None,
    system: System = None,
    system_file: SystemFile = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    think: Think = None,
    json_schema: JsonSchema = None,
    regex: Regex = None,
    grammar: GrammarFile = None,
    chat_template: ChatTemplate = None,
    ignore_settings: IgnoreSettings = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    draft: Draft = "auto",
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt, printing the text as it comes.

    The answer has at most 512 tokens, unless the model or --max-tokens sets another limit.
    """
    options = _options(locals())
    if words == ["-"] and prompt_file is None:
        words, prompt_file = None, STDIN
    if words and prompt is not None:
        raise ArgumentError("give the prompt as an argument or with --prompt, not both")
    if prompt_file == system_file == STDIN:
        raise ArgumentError("standard input can't hold both the prompt and the system prompt")
    prompt = " ".join(words) if words else prompt
    system_pieces = _file(system, system_file, "system")
    prompt_pieces = None if prompt_file == STDIN else _file(prompt, prompt_file, "prompt")
    has_prompt = prompt is not None or prompt_pieces is not None
    may_be_piped = system_file != STDIN and reading.is_redirected()
    no_prompt = ArgumentError(
        "give a prompt: as an argument, with --prompt-file, or through a pipe"
    )
    if not (has_prompt or may_be_piped or prompt_file):
        raise no_prompt

    source = find(model, quant, context, kv_dtype, device, chat_template)
    settings = asking.sampler_for(source, options).settings
    if max_tokens is None and settings.max_new_tokens is None and settings.max_length is None:
        options["max_tokens"] = USUAL_MAX_TOKENS
    if system_pieces is not None:
        system = _text(source, system_pieces, system_file, "the system prompt")
    if prompt_pieces is not None:
        prompt = _text(source, prompt_pieces, prompt_file, "the prompt")
    is_piped = prompt_file == STDIN or (may_be_piped and (not has_prompt or _is_input_coming()))
    piped = _text(source, reading.pieces(STDIN), STDIN, "the prompt") if is_piped else ""
    if not (has_prompt or piped or prompt_file):
        raise no_prompt
    prompt = "\n\n".join(x for x in (piped, prompt) if x)

    reply = asking.reply_to_prompt(source, prompt, raw, system, options)
    answer = Generation(load(source, budget, threads, draft)._engine, reply)
    if as_json:
        print(_as_json(answer))
    else:
        stream(answer, sys.stdout)
    if may_be_piped and not is_piped:
        _require_no_late_input()


def chat(
    model: Model,
    system: System = None,
    system_file: SystemFile = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    think: Think = None,
    json_schema: JsonSchema = None,
    regex: Regex = None,
    grammar: GrammarFile = None,
    chat_template: ChatTemplate = None,
    ignore_settings: IgnoreSettings = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    draft: Draft = "auto",
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Talk with the model. Each line, typed or piped, is a message or a command such as /help."""
    options, system_pieces = _options(locals()), _file(system, system_file, "system")
    source = find(model, quant, context, kv_dtype, device, chat_template)
    if system_pieces is not None:
        system = _text(source, system_pieces, system_file, "the system prompt")
    # What can be refused is refused before the weights are loaded.
    asking.sampler_for(source, options)
    asking.grammar_for(source, options)
    asking.opening(source, system)
    conversation = load(source, budget, threads, draft).chat(system)
    warnings.filterwarnings("always", "the chat outgrew")
    Conversation(source, conversation, options, sys.stderr if as_json else sys.stdout).run()
    if as_json:
        print(json.dumps({"messages": conversation.messages}))
