"""From `--draft` to what the engine drafts with."""

from dataclasses import dataclass

from snell import ArgumentError, Program
from snell.backends.registry import REFERENCE
from snell.llm.drafting.costs import step_costs
from snell.llm.drafting.draft_model import DraftModel
from snell.llm.drafting.lookup import Lookup
from snell.llm.drafting.policy import Drafting
from snell.llm.sources.source import Source
from snell.llm.tokenizer import UNUSED

AUTO, NONE = "auto", "none"
PADDING = 0.01  # of a vocabulary. Models of one family pad theirs to different sizes


@dataclass(frozen=True)
class Drafter:
    """What is to draft, before anything is compiled: a model, or else the text itself."""

    model: Source | None = None

    def started(self, source: Source, program: Program, threads: int | None) -> Drafting | None:
        """None if the program can't try several tokens at once, or is only an interpreter."""
        capacity = source.capacity
        if capacity.rows == 1 or (self.model is None and program.device == REFERENCE):
            return None
        costs = step_costs(program, capacity.rows, capacity.context, source.vocabulary)
        if self.model is None:
            return Drafting(Lookup, costs)
        own = self.model.program(self.model.capacity.text_entries, 0, threads)
        own_costs = step_costs(own, 1, self.model.context, self.model.vocabulary)
        vocabulary = min(source.vocabulary, self.model.vocabulary)
        return Drafting(DraftModel(own, self.model.capacity, vocabulary, own_costs).follow, costs)


def require_same_tokens(source: Source, draft: Source) -> None:
    """Either may have a few at its end that the other lacks."""
    problem = f"the draft model {draft.name} has another vocabulary than {source.name}"
    if abs(draft.vocabulary - source.vocabulary) > PADDING * source.vocabulary:
        raise ArgumentError(f"{problem}: {draft.vocabulary:,} tokens, not {source.vocabulary:,}")
    ours, theirs = _spellings(source), _spellings(draft)
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise ArgumentError(
                f"{problem}: its token {token} is {theirs[token]!r:.40}, not {ours[token]!r:.40}"
            )


def _spellings(source: Source) -> dict[int, str]:
    vocabulary = source.tokenizer.native.get_vocab()
    return {token: text for text, token in vocabulary.items() if not text.startswith(UNUSED)}
