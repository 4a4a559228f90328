"""A mixture of experts that reads and computes only those that were chosen.

Each expert's tokens are put in tiles of a few rows, the last one padded. A tile is then an ordinary
matrix product, whose weight is picked by a loaded index.
"""

import snell
from snell import Tensor
from snell.ir.symbolic import as_expr, maximum, minimum
from snell.nn.layers import Linear
from snell.nn.quantised import Quantised

TILE = 8  # rows
FEW = 16  # tokens. So few would leave tiles nearly empty, so each gets a tile of one row


class Routing:
    """Where each token meets each of the experts that it chose."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        tokens, each = chosen.shape
        rows = minimum(maximum((as_expr(tokens) - FEW) * TILE, 1), TILE)
        # Each expert wastes less than a tile. With few tokens, the last term lifts that limit.
        most = maximum((as_expr(tokens) * each + experts * (TILE - 1)) // TILE, 1)
        tiles = minimum(tokens * each, most + maximum(FEW + 1 - as_expr(tokens), 0) * FEW * each)
        height = snell.full((), rows, dtype=snell.i32)

        chosen, numbers = chosen.int(), snell.arange(experts, dtype=snell.i32)
        wants = (chosen[..., None] == numbers).sum(1, dtype=snell.i32)
        repeats = (chosen[..., None] == chosen[:, None]).triu().sum(-1, dtype=snell.i32)
        place = wants.cumsum(0, dtype=snell.i32).gather(1, chosen) - repeats  # in its expert's rows
        needed = (wants.sum(0, dtype=snell.i32) + height - 1) // height
        ends = needed.cumsum(0, dtype=snell.i32)
        self.tile, self.row = (ends - needed)[chosen] + place // height, place % height

        # Spare tiles repeat the last expert in use, and spare rows the first token.
        tile = snell.arange(tiles, dtype=snell.i32).minimum(ends[-1] - 1)
        self.experts = (ends <= tile[:, None]).sum(1, dtype=snell.i32)
        token = snell.arange(tokens, dtype=snell.i32)[:, None].expand(tokens, each)
        blank = snell.zeros(tiles, rows, dtype=snell.i32)
        choice = snell.arange(each, dtype=snell.i32).expand(tokens, each)
        self.tokens = blank.index_put((self.tile, self.row), token)
        self.choices = blank.index_put((self.tile, self.row), choice)

    def spread(self, x: Tensor) -> Tensor:
        """From (tokens, features), or (tokens, chosen, features), to (tiles, rows, features)."""
        return x[self.tokens] if x.ndim == 2 else x[self.tokens, self.choices]

    def linear(self, weights: Tensor | Quantised) -> Linear:
        """From (experts, outputs, inputs), the layer that takes each tile through its expert."""
        return Linear(weights.index_select(0, self.experts))

    def collect(self, y: Tensor) -> Tensor:
        """From (tiles, rows, features) to (tokens, chosen, features)."""
        return y[self.tile, self.row]
