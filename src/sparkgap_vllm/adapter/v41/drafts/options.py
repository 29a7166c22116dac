"""The method's `speculator_options`, the constants of its policy, and the widths of step that follow."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from sparkgap_vllm.adapter.v41.drafts import METHOD
from sparkgap_vllm.errors import Refusal

COPY_WIDTHS = (15, 31)
# In a step, over all streams. With more, the EXL3 kernels round otherwise, and attention has hung on GB10.
MOST_ROWS = 64
# Owners' GB10s take 3.2 to 3.4 ms more for each row, and about 33 ms for a step of one row with its drafter.
GB10_ROW_COST = 0.1

# A copy's source is the longest earlier match of the context's end, counted up to this many tokens.
LONGEST_MATCH = 32
# Short matches are common in any text, and seldom go on. They count only for a while after a long one.
LONG_MATCH, SHORT_MATCH, COPYING_TOKENS = 24, 2, 128
# The odds that a match of n tokens goes on are about ODDS x n^POWER, in files before and after real commits.
ODDS, POWER = 0.3, 1.7
# Steps stay wide for this long after a long draft: dead rows are cheap, and a copy mostly goes on after an edit.
WIDE_STEPS = 3


class DraftOptions(BaseModel, frozen=True, strict=True, extra="forbid"):
    block: int = Field(ge=1, le=min(COPY_WIDTHS) - 1)  # DSpark's drafts: the user's `num_speculative_tokens`
    confident_drafts: bool = True
    copy_drafts: Literal[0, 15, 31] = 31
    # What one more live row adds to a step's time, as a share of a step of one row.
    draft_row_cost: float = Field(GB10_ROW_COST, ge=0, le=1)
    markov_screen: bool = True

    @classmethod
    def parse(cls, given: dict[str, Any], block: int) -> Self:
        try:
            return cls.model_validate(given | {"block": block})
        except ValidationError as error:
            fault = error.errors()[0]
            key = "num_speculative_tokens" if fault["loc"][0] == "block" else fault["loc"][0]
            keys = ", ".join(name for name in cls.model_fields if name != "block")
            raise Refusal(
                f"in --speculative-config, {key} cannot be {fault['input']!r}: {fault['msg'].lower()}. "
                f"The keys of speculator_options are {keys}."
            ) from None

    @classmethod
    def of(cls, vllm_config: Any) -> Self | None:
        """None if the engine drafts by another method, or not at all."""
        spec = vllm_config.speculative_config
        return cls(**spec.speculator_options) if spec and spec.custom_method == METHOD else None

    @property
    def cuts_drafts(self) -> bool:
        """Whether a step may have dead rows."""
        return self.confident_drafts or self.copy_drafts > 0

    @property
    def widest(self) -> int:
        return self.copy_drafts or self.block

    def first_row_cost(self, streams: int) -> float:
        """A stream's own row, and its share of the time that does not depend on a step's rows."""
        return self.draft_row_cost + (1 - self.draft_row_cost) / streams

    def widths(self, streams: int) -> list[int]:
        """The drafts a stream that a step of so many streams may hold."""
        fitting = (width for width in COPY_WIDTHS if width <= self.copy_drafts and streams * (width + 1) <= MOST_ROWS)
        return [self.block, *fitting]

    def width_for(self, streams: int, lengths: Iterable[int]) -> int:
        """The narrowest width that holds drafts of all these lengths, or else the widest."""
        widths, longest = self.widths(streams), max(lengths, default=0)
        return next((width for width in widths if width >= longest), widths[-1])

    def graphs(self, most_streams: int) -> dict[int, int]:
        """For each count of rows a stream, the most streams that have it in one step."""
        return {width + 1: streams for streams in range(1, most_streams + 1) for width in self.widths(streams)}
