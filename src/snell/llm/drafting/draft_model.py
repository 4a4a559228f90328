"""Drafts with a smaller model, which keeps a KV cache of its own and takes its likeliest tokens."""

from snell import Program
from snell.llm import graphs
from snell.llm.drafting.costs import StepCosts
from snell.llm.drafting.guesses import Followed, Odds
from snell.llm.graphs import CHUNK, Capacity
from snell.llm.paging import pages_of
from snell.llm.sampling import GREEDY

PRIOR = 0.85  # that a token is right. It is high, since the odds are learnt only by drafting


class DraftModel:
    """`vocabulary` is the number of tokens that both models have."""

    def __init__(
        self, program: Program, capacity: Capacity, vocabulary: int, costs: StepCosts
    ) -> None:
        self.program, self.capacity = program, capacity
        self.vocabulary, self.costs = vocabulary, costs
        self.pages = pages_of(capacity)

    def follow(self, text: Followed) -> "_Follower":
        return _Follower(self, text.tokens)

    def clear(self) -> None:
        """A mask hides what is left in a page only if that is finite."""
        self.program.reset()
        self.pages = pages_of(self.capacity)


class _Follower:
    """It shares its pages with no other text. Past `filled`, they hold its last draft."""

    def __init__(self, model: DraftModel, tokens: list[int]) -> None:
        self._model, self._tokens, self._odds = model, tokens, Odds(PRIOR)
        self._pages, self._hold = model.pages, model.pages.hold([], None)
        self._drafted: list[int] = []

    def chances(self, most: int) -> list[float]:
        self._review()
        if self._pages is not self._model.pages:
            return []  # its numbers weren't finite, on this text or one beside it
        most = min(most, self._model.capacity.context - len(self._tokens))
        return [self._odds.chance**n for n in range(1, most + 1)]

    def token_seconds(self) -> float:
        return self._model.costs.step(1, len(self._tokens))

    def draft(self, count: int) -> list[int]:
        """It reads a long prompt a chunk at a time, so that other texts aren't held up."""
        hold, length = self._hold, len(self._tokens)
        stop = min(hold.filled + CHUNK, length)
        token = self._feed(self._tokens[hold.filled : stop])
        if token is None:
            return []
        self._pages.advance(hold, stop - hold.filled, self._tokens)
        drafted = []
        while token is not None and stop == length:
            drafted.append(token)
            token = self._feed([token], len(drafted) - 1) if len(drafted) < count else None
        self._drafted = drafted
        return drafted

    def close(self) -> None:
        self._pages.release(self._hold, self._tokens)

    def _review(self) -> None:
        hold, drafted = self._hold, self._drafted
        came = self._tokens[hold.filled :]
        right = self._odds.review(drafted, came)
        if not drafted:
            return
        # The last token of the draft was never fed, and that of the text has to be.
        for _ in range(min(right, len(drafted) - 1, len(came) - 1)):
            self._pages.advance(hold, 1, self._tokens)
        self._pages.drop_draft(hold)
        self._drafted = []

    def _feed(self, tokens: list[int], row: int = 0) -> int | None:
        """The next token, or None if there is no room or no answer. `row` is of a draft."""
        model, pages, start = self._model, self._pages, self._hold.filled + row
        is_sound = pages is model.pages
        if not (tokens and is_sound and pages.extend(self._hold, start + len(tokens), row > 0)):
            return None
        known = [min(x, model.vocabulary - 1) for x in tokens]
        tables = pages.tables(self._hold, row)
        token = int(graphs.feed(model.program, known, start, GREEDY, tables))
        if token < 0:
            model.clear()
            return None
        return min(token, model.vocabulary - 1)
