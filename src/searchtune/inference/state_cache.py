"""Maps KV cache slots to rows of the recurrent state pool. It contains no tensors.

A state is as large as the keys and values of thousands of tokens, so few are cached. A sequence resumes from its latest
cached state and recomputes the tokens after it.
"""

import numpy as np
from numpy.typing import NDArray

from searchtune.models.attention import Indices
from searchtune.models.config import STATE_ROWS_PER_SEQUENCE


class StateCache:
    """Row 0 is the zero state, from which a sequence starts. Other rows are evicted in LRU order."""

    def __init__(self, row_count: int, slot_count: int) -> None:
        self.max_sequences = row_count // STATE_ROWS_PER_SEQUENCE
        self.rows = np.zeros(slot_count + 1, np.int64)
        """For each slot, the row of the state after it, or 0."""
        self._slots, self._use_times = np.zeros((2, row_count + 1), np.int64)
        self._is_transient = np.zeros(row_count + 1, bool)
        self._clock = 0

    def find_resume_position(self, path: Indices) -> int:
        """The length of the longest prefix of `path` whose state is cached."""
        cached = np.flatnonzero(self.rows[path])
        return int(cached[-1]) + 1 if len(cached) else 0

    def evict(self, slots: Indices) -> None:
        rows = self.rows[slots]
        self.rows[slots] = self._slots[rows] = self._use_times[rows] = 0
        self._is_transient[rows] = False

    def assign_rows(
        self, sources: Indices, targets: Indices, is_transient: NDArray[np.bool_]
    ) -> tuple[Indices, Indices]:
        """Return the rows that one pass reads for the slots `sources`, and writes for the slots `targets`.

        A target gets row 0, and is not written, if it is cached already or if earlier targets took every row.
        A transient state is evicted once a pass has continued from it.
        """
        self._clock += 1
        source_rows, cached_rows = self.rows[sources], self.rows[targets]
        self._use_times[source_rows] = self._use_times[cached_rows] = self._use_times[0] = self._clock
        _, first_indices = np.unique(targets, return_index=True)
        unused = np.argsort(self._use_times, kind="stable")[: np.count_nonzero(self._use_times < self._clock)]
        stored = np.sort(first_indices[cached_rows[first_indices] == 0])[: len(unused)]
        rows, slots = unused[: len(stored)], targets[stored]
        self.evict(self._slots[rows])
        self.rows[slots], self._slots[rows], self._use_times[rows] = rows, slots, self._clock
        self._is_transient[rows] = is_transient[stored]
        target_rows = np.zeros_like(targets)
        target_rows[stored] = rows
        self.evict(np.setdiff1d(sources[self._is_transient[source_rows]], targets))
        return source_rows, target_rows
