"""The lines of `snell chat`: messages, and the commands that users of ollama and llama.cpp know."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from snell import ArgumentError, ModelError
from snell.cli import reading
from snell.llm import Chat, Generation, asking, room
from snell.llm.asking import Options
from snell.llm.sources.source import LONGEST_CONTEXT, Source

QUOTES = '"""'
HELP = f"""\
/bye, /exit, /quit           End the chat
/clear                       Forget every turn, but not the system prompt
/regen                       Answer the last message anew
/read FILE                   Put a text file before the next message
/set system TEXT             Change the system prompt
/set parameter NAME VALUE    Change an option, such as temperature
/set think, /set nothink     Switch a reasoning model's thinking on or off
/show system|parameters|template
/help, /?                    Show this list
Put {QUOTES} around a message of several lines. To start one with a slash, type two."""

_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"exit": "bye", "quit": "bye", "reset": "clear", "retry": "regen", "?": "help"}
_FOR_THE_MODEL = "think", "nothink"  # some models take these in a message, like /no_think
_PARAMETERS: dict[str, Callable[[str], Any]] = {
    "max_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "stop": str,
    "seed": int,
}
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_CUT_SHORT = {
    "max_tokens": "[stopped at --max-tokens]",
    "max_time": "[stopped at the model's max_time]",
    "context": "[stopped: the context is full]",
}


def stream(answer: Generation, out: TextIO) -> None:
    """A thought goes to standard error, so that `out` gets only the answer."""
    shown, is_thinking = 0, False

    def show_thought(is_over: bool) -> None:
        nonlocal shown, is_thinking
        if thought := answer.reasoning_content[shown:]:
            print(
                thought if shown else f"[thinking] {thought}", end="", file=sys.stderr, flush=True
            )
            shown, is_thinking = shown + len(thought), True
        if is_thinking and is_over:
            _tell("\n[done thinking]")
            is_thinking = False

    for piece in answer:
        show_thought(is_over=bool(piece))
        print(piece, end="", file=out, flush=True)
    show_thought(is_over=True)
    print(file=out, flush=True)
    if answer.finish_reason in _CUT_SHORT:
        _tell(_CUT_SHORT[answer.finish_reason])


def unlimited(max_tokens: int | None) -> int | None:
    """As in llama.cpp and ollama, -1 asks for no limit but the context."""
    return LONGEST_CONTEXT if max_tokens == -1 else max_tokens


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _NotACommandError(Exception):
    """The line is reported, and even a piped chat goes on."""


class Conversation:
    def __init__(self, source: Source, chat: Chat, options: Options, out: TextIO) -> None:
        self.source, self.chat, self.options, self.out = source, chat, options, out
        self.is_typed = sys.stdin is not None and sys.stdin.isatty()
        self.files: list[str] = []  # their texts, for the next message
        self.lines = self._typed() if self.is_typed else self._piped()

    def run(self) -> None:
        for line in filter(str.strip, self.lines):
            try:
                if not self._take(line):
                    break
            except KeyboardInterrupt:
                print(file=self.out, flush=True)
                _tell("[stopped]")
            except _NotACommandError:
                _tell(
                    f"snell: {line.strip():.60} isn't a command here, and wasn't sent. "
                    "/help lists the commands, and // starts a message with a slash"
                )
            except ArgumentError as error:
                if not self.is_typed:  # a script can't mend its message
                    raise
                _tell(f"snell: {error}")

    def _typed(self) -> Iterator[str]:
        """Ctrl-C clears the line, and Ctrl-D ends the chat."""
        with contextlib.suppress(ImportError):  # Windows' console edits lines itself
            import readline  # noqa: F401
        _tell("Ctrl-C stops an answer, Ctrl-D or /bye ends the chat, and /help lists the commands.")
        while True:
            try:
                yield input("> " if sys.stdout.isatty() else "")
            except KeyboardInterrupt:
                _tell("")
            except EOFError:
                return _tell("")

    def _piped(self) -> Iterator[str]:
        return (self._text(x, "the message") for x in reading.piped_lines())

    def _text(self, pieces: Iterator[str], what: str) -> str:
        text = room.joined(self.source.tokenizer, pieces, self.source.context, what)
        return text.removesuffix("\n")

    def _take(self, line: str) -> bool:
        """False if the line ends the chat."""
        command = _COMMAND.fullmatch(line.strip())
        if command is None or command[1] in _FOR_THE_MODEL:
            is_escaped = line.startswith("//") and _COMMAND.fullmatch(line[1:].strip())
            self._send(line[1:] if is_escaped else self._unquoted(line))
            return True
        name, rest = command[1].lower(), command[2] or ""
        match _ALIASES.get(name, name), rest.split(maxsplit=1):
            case "bye", []:
                return False
            case "help", _:
                _tell(HELP)
            case "clear", []:
                self.chat.clear()
                self.files.clear()
                _tell("[cleared]")
            case "regen", []:
                stream(self.chat.regenerate(**self.options), self.out)
            case "read", [_, *_]:
                self._read(Path(rest).expanduser())
            case "system", [_, *_]:
                self._set_system(rest)
            case "set", ["system", text]:
                self._set_system(text)
            case "set", ["parameter", setting] if len(setting.split()) > 1:
                self._set_parameter(*setting.split(maxsplit=1))
            case "set", ["think" | "nothink" as switch]:
                self.options["think"] = switch == "think"
            case "show", ["system"]:
                _tell(self.chat.system or "[there is no system prompt]")
            case "show", ["parameters"]:
                self._show_parameters()
            case "show", ["template"]:
                _tell(str(self.source.tokenizer.templates.source()))
            case _:
                raise _NotACommandError
        return True

    def _unquoted(self, start: str) -> str:
        """A text that opens with triple quotes goes on to the line that ends with them."""
        if not start.startswith(QUOTES) or QUOTES in start.rstrip()[3:-3]:
            return start
        lines, size, counted = [start.removeprefix(QUOTES)], 0, 0
        while not lines[-1].rstrip().endswith(QUOTES):
            if (line := next(self.lines, None)) is None:
                raise ArgumentError(f"the text that opens with {QUOTES} is never closed")
            lines.append(line)
            size += len(line) + 1
            if size > 2 * counted + room.PIECE and not self.is_typed:  # a pipe may be endless
                self._text(room.pieces_of("\n".join(lines)), "the message")
                counted = size
        return "\n".join(lines).rstrip().removesuffix(QUOTES).strip("\n")

    def _send(self, message: str) -> None:
        files, self.files = self.files, []
        stream(self.chat.send("\n\n".join([*files, message]), **self.options), self.out)

    def _read(self, path: Path) -> None:
        if path == reading.STDIN:
            raise ArgumentError("/read takes a file, since the messages come from standard input")
        self.files.append(self._text(reading.pieces(path), str(path)))
        _tell(f"[{path} will go before the next message]")

    def _set_system(self, text: str) -> None:
        try:
            self.chat.system = self._unquoted(text)
        except ModelError as error:  # the chat can go on without it
            raise ArgumentError(str(error)) from None

    def _set_parameter(self, name: str, text: str) -> None:
        name = name.replace("-", "_")
        name = _OLLAMA_NAMES.get(name, name)
        if name not in _PARAMETERS:
            raise ArgumentError(f"there is no parameter {name!r}, only {', '.join(_PARAMETERS)}")
        try:
            value = _PARAMETERS[name](text)
        except ValueError:
            raise ArgumentError(f"{name} can't be {text!r:.80}") from None
        value = unlimited(value) if name == "max_tokens" else value
        options = cast(Options, {**self.options, name: value})
        asking.sampler_for(self.source, options)  # which refuses a value that is out of range
        self.options = options

    def _show_parameters(self) -> None:
        settings = asking.sampler_for(self.source, self.options).settings
        for name in _PARAMETERS:
            _tell(f"{name:20}{getattr(settings, name, self.options.get(name))}")
