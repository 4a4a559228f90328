"""Whether a prompt fits in the context.

Tokenising takes over a hundred bytes for each character, so a long text is first counted in pieces,
and only as far as it takes to see that it can't fit.
"""

from collections.abc import Iterable, Iterator

from snell import ArgumentError
from snell.llm.tokenizer import Tokenizer, require_text

PIECE = 1 << 15  # characters
SLACK = 32  # tokens, which is more than cutting a text in two adds


def pieces_of(text: str) -> Iterator[str]:
    return (text[n : n + PIECE] for n in range(0, len(text), PIECE))


def joined(
    tokenizer: Tokenizer, pieces: Iterable[str], context: int, what: str = "the prompt"
) -> str:
    """The text, unless it is surely too long. It may be endless, and all pieces but its last
    have PIECE characters."""
    kept, tokens = [], 0
    for piece in pieces:
        kept.append(piece)
        if len(piece) < PIECE:
            continue
        tokens += len(tokenizer.tokens(piece, special=False)) - SLACK
        # A tokenizer may drop characters, or take any run of unknown ones as one token.
        fewest = len(kept) * PIECE // tokenizer.longest_token
        if max(tokens, fewest) > context:
            raise ArgumentError(
                f"{what} has over {context} tokens, and the context holds {context}"
            )
    return "".join(kept)


def require_short(tokenizer: Tokenizer, text: str, context: int, what: str = "the prompt") -> None:
    """What passes is safe to tokenise, but may still be a little too long."""
    joined(tokenizer, pieces_of(require_text(text, what)), context, what)


def require_room(
    prompt_tokens: int, context: int, max_tokens: int | None = None, what: str = "the prompt"
) -> None:
    if not prompt_tokens:
        raise ArgumentError(f"{what} has no tokens")
    sizes = f"{what} has {prompt_tokens} tokens, and the context holds {context}"
    if prompt_tokens > context:
        raise ArgumentError(sizes)
    if prompt_tokens == context and max_tokens != 0:
        raise ArgumentError(f"{sizes}, which leaves no room for an answer")
