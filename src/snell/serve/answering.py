"""The answers to one request while they are under way, whichever API it came through."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from snell.serve.batcher import Batcher, Events
from snell.serve.calls.reader import Call
from snell.serve.choice import Choice, Delta

LONGEST_SILENCE = 10  # seconds, while a call is being written. Clients give up on a silent stream


async def _until_sent() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


async def _client(request: Request) -> str:
    """It differs for each API key."""
    return str(request.state.client)


UntilSent = Annotated[ExitStack, Depends(_until_sent)]
Client = Annotated[str, Depends(_client)]


class Usage(NamedTuple):
    """In tokens."""

    read: int
    cached: int  # of those that were read
    written: int
    thought: int  # of those that were written


class Thought(NamedTuple):
    text: str


class Words(NamedTuple):
    text: str


@dataclass(frozen=True)
class Answers:
    model: Batcher
    choices: Sequence[Choice]
    events: Events
    n: int  # for each prompt

    async def deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self.choices)
        while unfinished:
            if isinstance(event := await self.events.get(), Exception):
                raise event
            unfinished -= event.finish_reason is not None
            yield event

    async def pieces(self) -> AsyncIterator[Thought | Words | Call | None]:
        """Of a single answer, in their order. None only shows that tokens are still coming."""
        last = time.monotonic()
        async for delta in self.deltas():
            if time.monotonic() - last >= LONGEST_SILENCE:
                last = time.monotonic()
                yield None
            if delta.thought:
                yield Thought(delta.thought)
            if delta.text:
                yield Words(delta.text)
            for call in delta.calls:
                yield call

    def usage(self) -> Usage:
        firsts = [x.answer for x in self.choices[:: self.n]]
        return Usage(
            read=sum(len(x.prompt_token_ids) for x in firsts),
            cached=sum(x.source.reused or 0 for x in firsts),
            written=sum(len(x.answer.token_ids) for x in self.choices),
            thought=sum(x.thought_tokens for x in self.choices),
        )
