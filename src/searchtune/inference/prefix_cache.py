"""Maps token prefixes to KV cache slots. It contains no tensors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from searchtune.models.attention import Indices

ROOT = 0
"""The parent of a first token. It holds no token, so padding writes its keys and values there."""
TOKEN_BITS = 24
EVICTION_FRACTION = 64  # an eviction scans every slot, so it frees at least 1/64 of them


class PrefixCache:
    """A trie with one slot for each token. Sequences pin their paths; unpinned slots are evicted in LRU order."""

    def __init__(self, capacity: int, on_evict: Callable[[Indices], None] | None = None) -> None:
        self.capacity = self.available = capacity
        self._on_evict = on_evict
        self._slots: dict[int, int] = {}
        """By key: the parent's slot, shifted by TOKEN_BITS, and the token id."""
        self._keys, self._pin_counts, self._release_times = np.zeros((3, capacity + 1), np.int64)
        self._free_slots = np.arange(1, capacity + 1)
        self._clock = 1

    def match_prefix(self, parent: int, token_ids: NDArray[np.int32]) -> Indices:
        """Pin and return the slots of the longest cached prefix of `token_ids` below `parent`."""
        matched, get_slot = [], self._slots.get
        for token_id in token_ids.tolist():
            if not (parent := get_slot(parent << TOKEN_BITS | token_id, ROOT)):
                break
            matched.append(parent)
        slots = np.array(matched, np.int64)
        self._pin_slots(slots)
        return slots

    def allocate_path(self, parent: int, token_ids: NDArray[np.int32]) -> Indices:
        """Pin and return new slots for `token_ids`, whose first is not cached below `parent`."""
        slots = self._reserve_slots(len(token_ids))
        self._free_slots = self._free_slots[len(slots) :]
        self._keys[slots] = keys = np.concatenate(([parent], slots))[:-1] << TOKEN_BITS | token_ids
        self._slots.update(zip(keys.tolist(), slots.tolist(), strict=True))
        self._pin_slots(slots)
        return slots

    def append_tokens(self, parents: Indices, token_ids: NDArray[np.int32]) -> Indices:
        """Pin and return a slot for one token below each of `parents`. Equal pairs get the same slot."""
        candidates, keys = self._reserve_slots(len(parents)), parents << TOKEN_BITS | token_ids
        slots = np.fromiter(map(self._slots.setdefault, keys.tolist(), candidates.tolist()), np.int64, len(keys))
        unused = candidates[slots != candidates]
        self._free_slots = self._free_slots[len(slots) - len(unused) :]
        self._free_slots[: len(unused)], self._keys[slots] = unused, keys
        self._pin_slots(slots)
        return slots

    def release(self, path: Indices) -> None:
        # Children get earlier times than their parents, so no slot is evicted before its descendants.
        self._pin_counts[path] -= 1
        self._release_times[path[::-1]] = np.arange(self._clock, self._clock + len(path))
        self._clock += len(path)
        self.available += int(np.count_nonzero(self._pin_counts[path] == 0))

    def _pin_slots(self, slots: Indices) -> None:
        self.available -= len(set(slots[self._pin_counts[slots] == 0].tolist()))
        np.add.at(self._pin_counts, slots, 1)

    def _reserve_slots(self, count: int) -> Indices:
        """Return the first `count` free slots, after evicting if there are fewer."""
        if count > len(self._free_slots):
            idle = np.flatnonzero((self._pin_counts == 0) & (self._release_times > 0))
            evicted_count = min(len(idle), max(count - len(self._free_slots), self.capacity // EVICTION_FRACTION))
            evicted = np.sort(idle[np.argpartition(self._release_times[idle], evicted_count - 1)[:evicted_count]])
            for key in self._keys[evicted].tolist():
                del self._slots[key]
            self._release_times[evicted] = 0
            self._free_slots = np.concatenate((self._free_slots, evicted))
            if self._on_evict:
                self._on_evict(evicted)
        return self._free_slots[:count].copy()
