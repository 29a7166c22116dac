"""Which block is in which slot. The scheduler keeps this for all ranks, so that they keep and drop the same blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Self

from sparkgap_vllm.disk_cache.store import RECORD


class Index:
    def __init__(self, slots: int, held: Iterable[tuple[bytes, int]] = ()) -> None:
        """`held` has keys and their slots, the longest unused first."""
        self.slots, self._slot_of = slots, OrderedDict(held)
        self._free = sorted(set(range(slots)) - set(self._slot_of.values()), reverse=True)

    @classmethod
    def agreed(cls, records_by_rank: Sequence[bytes]) -> Self:
        """The blocks that every rank has in the same slot."""
        slots = zip(*map(RECORD.iter_unpack, records_by_rank), strict=False)
        held = sorted(
            (written, key, slot)
            for slot, ((key, written), *others) in enumerate(slots)
            if written and all(other == key for other, _ in others)
        )
        return cls(min(map(len, records_by_rank)) // RECORD.size, ((key, slot) for _, key, slot in held))

    def __len__(self) -> int:
        return len(self._slot_of)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def use(self, key: bytes) -> int:
        """The key's slot. A new key gets a free one, or else that of the longest unused block."""
        if key in self._slot_of:
            self._slot_of.move_to_end(key)
        else:
            self._slot_of[key] = self._free.pop() if self._free else self._slot_of.popitem(last=False)[1]
        return self._slot_of[key]

    def forget(self, keys: Iterable[bytes]) -> None:
        self._free += [self._slot_of.pop(key) for key in keys if key in self._slot_of]
