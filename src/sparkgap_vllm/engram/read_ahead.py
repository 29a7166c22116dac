"""Has the rows of prompts read before the steps that need them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.engram.hashing import Hash, Integers
from sparkgap_vllm.engram.reader import Reader


@dataclass
class Prompt:
    tokens: Sequence[int]
    length: int  # The reply may be appended to `tokens`.
    expected: int = 0  # The reader has been told of the tokens before this one.


class ReadAhead:
    """Stays a whole step of `step_tokens` ahead, since the next chunk may be that large whatever this one's size."""

    def __init__(
        self,
        reader: Reader,
        hash: Hash,
        share: slice,
        step_tokens: int,
        is_image: Callable[[Integers], NDArray[np.bool_]],
    ) -> None:
        self._reader, self._hash, self._share = reader, hash, share
        self._step_tokens, self._is_image = step_tokens, is_image
        self._prompts: dict[str, Prompt] = {}

    def add(self, request: str, tokens: Sequence[int]) -> None:
        self._prompts[request] = Prompt(tokens, len(tokens))

    def remove(self, request: str) -> None:
        self._prompts.pop(request, None)

    def step(self, chunks: Mapping[str, range]) -> None:
        """Takes each prompt's tokens in the step that is being prepared, which the GPU may not reach for a while."""
        prompts = [(self._prompts[request], chunk) for request, chunk in chunks.items() if request in self._prompts]
        self._expect(prompts)
        unfinished = [(prompt, chunk) for prompt, chunk in prompts if chunk.stop < prompt.length]
        share = self._step_tokens // max(len(unfinished), 1)
        self._expect([(prompt, range(chunk.stop, chunk.stop + max(share, len(chunk)))) for prompt, chunk in unfinished])

    def _expect(self, chunks: Sequence[tuple[Prompt, range]]) -> None:
        """One table after another, in the order in which the model needs them."""
        rows = []
        for prompt, chunk in chunks:
            first, stop = max(chunk.start, prompt.expected), min(chunk.stop, prompt.length)
            if first < stop:
                history = min(self._hash.history, first)
                tokens = np.array(prompt.tokens[first - history : stop])
                rows.append(self._hash.rows(tokens, self._is_image(tokens), self._share)[:, history:])
                prompt.expected = stop
        for table, of_table in enumerate(np.concatenate(rows, 1) if rows else ()):
            self._reader.expect(table, of_table)
