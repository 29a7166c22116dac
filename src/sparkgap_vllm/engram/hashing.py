"""Engram's hash on the host, to read a prompt's rows ahead. The rows that a step gets come from vLLM's own hash."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Hash:
    token_map: NDArray[np.integer]  # each token's id after case, accents and spaces are folded
    pad_id: int
    multipliers: Integers  # [tables, the longest n-gram's tokens]
    primes: Integers  # [tables, n-gram sizes, heads]: the heights of the columns

    @property
    def history(self) -> int:
        """How many tokens an n-gram reaches back."""
        return int(self.multipliers.shape[1]) - 1

    def rows(self, tokens: Integers, is_image: NDArray[np.bool_], columns: slice) -> NDArray[np.int32]:
        """[tables, tokens, those columns], for a sequence that begins with these tokens."""
        tables, _, heads = self.primes.shape
        ids = np.concatenate([np.full(self.history, -1), np.where(is_image, -1, self.token_map[tokens])])
        is_cut, mixed, by_size = np.zeros(len(tokens), bool), np.zeros((tables, len(tokens)), np.int64), []
        for back in range(self.history + 1):
            earlier = ids[self.history - back : len(ids) - back]
            is_cut |= earlier < 0  # No n-gram reaches past an image or the start.
            by_size.append(mixed := mixed ^ np.where(is_cut, self.pad_id, earlier) * self.multipliers[:, back, None])
        primes = self.primes.reshape(tables, -1)
        firsts, chosen = primes.cumsum(1) - primes, range(primes.shape[1])[columns]
        rows = np.empty((tables, len(tokens), len(chosen)), np.int32)
        for table, (place, column) in product(range(tables), enumerate(chosen)):
            # An idle GPU may be waiting. NumPy divides by one number several times as fast as it takes a remainder.
            mixed, prime = by_size[1 + column // heads], primes[table, column]
            rows[table, :, place] = mixed[table] - mixed[table] // prime * prime + firsts[table, column]
        return rows
