"""`snell generate` and `snell chat`."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from snell import ArgumentError
from snell.cli.options import (
    Budget,
    Context,
    Device,
    Json,
    KvDtype,
    Model,
    Quant,
    Threads,
    load,
    read_text,
)
from snell.llm import Generation
from snell.llm.chat import opening
from snell.llm.loading import find
from snell.llm.model import require_room
from snell.llm.sampling import Sampler, Sampling

_OWN = "By default, the model's own."
MaxTokens = Annotated[int | None, typer.Option(min=0, help="Stop after so many new tokens.")]
Temperature = Annotated[float | None, typer.Option(help=f"0 is greedy. {_OWN}")]
TopK = Annotated[int | None, typer.Option(help=f"Keep the k likeliest tokens; 0 is all. {_OWN}")]
TopP = Annotated[
    float | None, typer.Option(help=f"Keep the fewest whose probabilities reach p. {_OWN}")
]
MinP = Annotated[
    float | None, typer.Option(help=f"Keep those with this share of the best's probability. {_OWN}")
]
Penalty = Annotated[
    float | None, typer.Option(help=f"Divides the logits of earlier tokens; 1 is none. {_OWN}")
]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may be repeated.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop"
_CUT_SHORT = {
    "max_tokens": "[stopped at --max-tokens]",
    "context": "[stopped: the context is full]",
}


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """From a command's arguments. What can be refused is refused before the weights are loaded."""
    sampling = {name: given[name] for name in _SAMPLING if given[name] not in (None, [])}
    Sampler(Sampling(**sampling), given["seed"])
    return sampling | {"max_tokens": given["max_tokens"], "seed": given["seed"]}


def _text(words: str | None, file: Path | None, option: str) -> str | None:
    """The line break that ends a file is the editor's, and not part of the text."""
    if words is not None and file is not None:
        raise ArgumentError(f"give --{option} or --{option}-file, not both")
    if file is not None and not (words := read_text(file).removesuffix("\n")) and str(file) != "-":
        raise ArgumentError(f"{file} is empty")
    return words


def _stream(answer: Generation, out: TextIO) -> None:
    for piece in answer:
        print(piece, end="", file=out, flush=True)
    print(file=out, flush=True)
    if answer.finish_reason in _CUT_SHORT:
        print(_CUT_SHORT[answer.finish_reason], file=sys.stderr)


def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Option(help="What to ask, or with --raw, what to continue.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        typer.Option(
            "--prompt-file", "--file", metavar="FILE", help="Or read it from here, or a pipe."
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt, printing the text as it comes."""
    options = _options(locals())
    if (prompt := _text(prompt, prompt_file, "prompt")) is None:
        is_piped = sys.stdin and not sys.stdin.isatty()
        if not (is_piped and (prompt := _text(None, Path("-"), "prompt"))):
            raise ArgumentError(
                "give a prompt: with --prompt, with --prompt-file, or through a pipe"
            )
    source = find(model, quant, context, kv_dtype, device)
    require_room(len(source.tokenizer.encode(prompt, raw)), source.context)
    answer = load(source, budget, threads).generate(prompt, raw=raw, **options)
    if not as_json:
        return _stream(answer, sys.stdout)
    fields = "prompt_token_ids", "token_ids", "finish_reason"
    print(json.dumps({"text": "".join(answer)} | {x: getattr(answer, x) for x in fields}))


def _lines() -> Iterator[str]:
    """What the user says. At a terminal, Ctrl-C clears the line, and Ctrl-D ends the chat."""
    if not sys.stdin.isatty():
        with open(0, encoding="utf-8-sig", closefd=False) as lines:
            try:
                yield from (line.removesuffix("\n") for line in lines)
            except UnicodeDecodeError as error:
                raise ArgumentError(f"standard input isn't UTF-8 text ({error})") from None
        return
    with contextlib.suppress(ImportError):  # Windows' console edits lines itself
        import readline  # noqa: F401
    print("Ctrl-C stops an answer, and Ctrl-D or /exit ends the chat.", file=sys.stderr)
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            return print(file=sys.stderr)


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    system_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Or read it from here.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Talk with the model. Each line is a message, typed or from a pipe."""
    options, system = _options(locals()), _text(system, system_file, "system")
    source = find(model, quant, context, kv_dtype, device)
    opening(source.tokenizer, system)
    conversation = load(source, budget, threads).chat(system)
    out = sys.stderr if as_json else sys.stdout
    warnings.filterwarnings("always", "the chat outgrew")
    for line in filter(str.strip, _lines()):
        if line.strip() == "/exit":
            break
        try:
            _stream(conversation.send(line, **options), out)
        except KeyboardInterrupt:
            print(file=out, flush=True)
            print("[stopped]", file=sys.stderr)
        except ArgumentError as error:
            if not sys.stdin.isatty():  # a script can't mend its message
                raise
            print(f"snell: {error}", file=sys.stderr)
    if as_json:
        print(json.dumps({"messages": conversation.messages}))
