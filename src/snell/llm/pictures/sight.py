"""Where a text has its pictures, and what a call that reads some of them is given."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snell import ModelError
from snell.models.towers.tower import Piece, Tower

Look = Callable[[Piece], NDArray[np.float32]]  # runs the tower
IS_PART, FEATURES, REACH = "is_part", "features", "reach"


class Sight:
    def __init__(
        self, tower: Tower, look: Look, pieces: Sequence[Piece], tokens: Sequence[int]
    ) -> None:
        places = np.flatnonzero(np.equal(tokens, tower.token))
        counts = [x.tokens for x in pieces]
        if len(places) != sum(counts):
            raise ModelError(
                f"the images take {sum(counts)} tokens, and the tokenizer gave them {len(places)}"
            )
        starts = places[np.cumsum([0, *counts[:-1]])].tolist()
        self._runs = {x: range(n, n + x.tokens) for x, n in zip(pieces, starts, strict=True)}
        self._tower, self._look, self._coordinates = tower, look, _coordinates(self._runs)
        self._last: dict[Piece, NDArray[np.float32]] = {}  # which the next chunk may go on with
        digest = hashlib.sha256()
        for array in (x for piece in pieces for x in piece.inputs.values()):
            digest.update(np.ascontiguousarray(array).data)
        self.digest = digest.digest()

    def coordinates(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        """Time, row and column. After the last picture, all three go on in step."""
        known = np.minimum(positions, len(self._coordinates) - 1)
        return (self._coordinates[known] + (positions - known)[:, None]).astype(np.int32)

    def chunk(self, start: int, count: int) -> int:
        """A piece whose tokens attend to its later ones is read in one call."""
        for run in self._runs.values() if self._tower.is_bidirectional else ():
            if start + count in run[1:]:
                return (run.start if run.start > start else run.stop) - start
        return count

    def arguments(self, positions: NDArray[np.int32]) -> dict[str, NDArray[Any]]:
        """For a call at consecutive positions. There are none if it has no part of a picture."""
        start, count, tower = int(positions[0]), len(positions), self._tower
        is_part, reach = np.zeros(count, bool), positions.copy()
        features = np.zeros((count, tower.depth, tower.width), np.float32)
        for piece, run in self._runs.items():
            own = (positions >= run.start) & (positions < run.stop)
            if own.any():
                if piece not in self._last:
                    self._last = {piece: self._look(piece)}
                features[own] = self._last[piece][positions[own] - run.start]
                is_part[own], reach[own] = True, min(run.stop, start + count) - 1
        if not is_part.any():
            return {}
        found: dict[str, NDArray[Any]] = {IS_PART: is_part, FEATURES: features}
        return found | {REACH: reach} if tower.is_bidirectional else found


def _coordinates(runs: dict[Piece, range]) -> NDArray[np.int64]:
    """Up to the token after the last picture. One takes as many places as its longer side."""
    parts, position, place = [], 0, 0
    for piece, run in runs.items():
        before = run.start - position
        parts.append(np.arange(place, place + before).repeat(3).reshape(-1, 3))
        parts.append(np.indices((1, piece.rows, piece.columns)).reshape(3, -1).T + place + before)
        position, place = run.stop, place + before + max(piece.rows, piece.columns)
    return np.concatenate([*parts, [[place] * 3]])
