"""Continuous batching: which tokens each pass computes, and in which slots. It holds no tensors.

A running request has a row in a set of tables. Rows that only decode one token are handled by array operations, so
Python visits a request only when it prefills, drafts, streams or finishes.
"""

from collections import deque
from collections.abc import Set
from itertools import count

import numpy as np
from numpy.typing import NDArray

from searchtune.inference.batch import Batch, Span
from searchtune.inference.prefix_cache import ROOT, PrefixCache
from searchtune.inference.request import Request
from searchtune.inference.state_cache import StateCache
from searchtune.models.attention import Indices

MAX_DRAFT_TOKENS = 192  # in one pass; each needs logits over the whole vocabulary
_NO_STEPS = np.zeros((4, 0), np.int64)


class Scheduler:
    """The oldest request has priority. One is admitted if all of it fits, and the youngest is preempted first."""

    def __init__(
        self, max_sequences: int, max_length: int, token_budget: int, stop_ids: Set[int], share_prefixes: bool = True
    ) -> None:
        self._max_length, self._token_budget, self._share_prefixes = max_length, token_budget, share_prefixes
        self._stop_ids, self._stop_array = stop_ids, np.array(sorted(stop_ids))
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}
        """By row, oldest first."""
        self._free_rows = list(reversed(range(max_sequences)))
        self._private_roots = count(-1, -1)
        self._is_blocked = False
        """The first waiting request did not fit, and no slot has been released since."""
        self._table_updates: list[Indices] = []
        self._pass_index = 0
        self.slot_table, self.token_ids = np.zeros((2, max_sequences, max_length), np.int32)
        self._logprobs, self._uniforms = np.zeros((2, max_sequences, max_length), np.float32)
        self.lengths, self._cached_lengths, self._roots = np.zeros((3, max_sequences), np.int64)
        self._prompt_lengths, self._length_limits = np.zeros((2, max_sequences), np.int64)
        self._is_decoding, self._is_observed = np.zeros((2, max_sequences), bool)
        self._temperatures = np.zeros(max_sequences, np.float32)
        self._trigger_ids = np.zeros((max_sequences, 2), np.int64)
        self.reset_cache(0, 0)

    def reset_cache(self, slot_count: int, state_count: int) -> None:
        """Start from an empty cache. Running requests will be prefilled again."""
        while self._running:
            self._preempt_youngest()
        self._states = StateCache(state_count, slot_count) if state_count else None
        self.cache = PrefixCache(slot_count, self._states.evict if self._states else None)
        self._last_passes = np.zeros(slot_count + 1, np.int64)
        self._is_blocked = False

    def add_request(self, request: Request) -> None:
        self._waiting.append(request)

    def remove_request(self, request: Request) -> None:
        """Release its slots, and save its tokens in it."""
        if (row := request.row) < 0:
            self._waiting.remove(request)
        else:
            request.token_ids = self.token_ids[row, : self.lengths[row]].astype(np.int64)
            request.logprobs, request.row = self._logprobs[row, : self.lengths[row]].copy(), -1
            self.cache.release(self.get_slots(row))
            self.lengths[row] = self._cached_lengths[row] = 0
            self._is_decoding[row] = False
            self._free_rows.append(row)
            del self._running[row]
        self._is_blocked = False

    def get_slots(self, row: int) -> Indices:
        return self.slot_table[row, : self._cached_lengths[row]].astype(np.int64)

    def schedule(self) -> Batch:
        self._pass_index += 1
        while self._count_spare_slots() < 0:
            self._preempt_youngest()
        decode_rows = self._schedule_decodes()
        spans: list[Span] = []
        budget, draft_budget = self._token_budget, MAX_DRAFT_TOKENS
        decoding = set(decode_rows.tolist())
        pending = deque(request for row, request in self._running.items() if row not in decoding)
        while budget > 0 and (request := pending.popleft() if pending else self._admit_request()):
            span, token_count = self._schedule_span(request, budget, draft_budget)
            spans.append(span)
            budget, draft_budget = budget - token_count, draft_budget - max(0, span.sample_count - 1)
        return self._build_batch(decode_rows, spans)

    def update(self, batch: Batch, token_ids: Indices, logprobs: NDArray[np.float32]) -> list[Request]:
        """Append the samples of a pass. Return the requests that are finished, for the caller to remove."""
        rows = batch.decode_rows
        sampled, lengths = token_ids[: len(rows), None], self.lengths[rows]
        has_event = self._is_observed[rows] | (lengths + 1 >= self._length_limits[rows])
        has_event |= (sampled == self._stop_array).any(axis=1) | (sampled == self._trigger_ids[rows]).any(axis=1)
        self.token_ids[rows, lengths], self._logprobs[rows, lengths] = sampled[:, 0], logprobs[: len(rows)]
        self.lengths[rows] += ~has_event
        parts = [(self._running[rows[index]], slice(index, index + 1)) for index in np.flatnonzero(has_event).tolist()]
        start = len(rows)
        for span in batch.spans:
            if span.sample_count:
                parts.append((span.request, slice(start, start + span.sample_count)))
                start += span.sample_count
        return [request for request, part in parts if self._accept_samples(request, token_ids[part], logprobs[part])]

    def _accept_samples(self, request: Request, token_ids: Indices, logprobs: NDArray[np.float32]) -> bool:
        row = request.row
        length, limit = int(self.lengths[row]), int(self._length_limits[row])
        for token_id, logprob in zip(token_ids.tolist(), logprobs, strict=True):
            self.token_ids[row, length], self._logprobs[row, length] = token_id, logprob
            length += 1
            is_finished = token_id in self._stop_ids or length >= limit
            if is_finished or not request.match_draft(token_id):
                break
        if self._cached_lengths[row] >= length:  # the rejected part of a draft
            self.cache.release(self.get_slots(row)[length - 1 :])
            self._cached_lengths[row] = length - 1
        self.lengths[row] = length
        if not is_finished:
            if request.parameters.on_token_ids:
                streamed = request.streamed_ids
                streamed += self.token_ids[row, request.prompt_length + len(streamed) : length].tolist()
                request.parameters.on_token_ids(streamed)
            if self._share_prefixes:
                request.update_draft(limit - length - 1, self._stop_ids)
            self._is_decoding[row], self._is_observed[row] = not request.draft_token_ids, request.observes_every_token
            self._trigger_ids[row] = [*request.trigger_ids, -1, -1][:2]
        return is_finished

    def _count_spare_slots(self) -> int:
        """The slots that remain once every running request has a slot for each of its tokens."""
        return self.cache.available - int(np.maximum(self.lengths - self._cached_lengths, 0).sum())

    def _preempt_youngest(self) -> None:
        request = self._running[next(reversed(self._running))]
        self.remove_request(request)
        self._waiting.appendleft(request)

    def _admit_request(self) -> Request | None:
        has_states = not self._states or len(self._running) < self._states.max_sequences
        if self._is_blocked or not (self._waiting and self._free_rows and has_states):
            return None
        request, row = self._waiting.popleft(), self._free_rows.pop()
        request.row, self._running[row] = row, request
        start, length = request.prompt_length, len(request.token_ids)
        limit = min(start + request.parameters.max_tokens, self._max_length)
        self.lengths[row], self._prompt_lengths[row], self._length_limits[row] = length, start, limit
        self.token_ids[row, :length], self._logprobs[row, :length] = request.token_ids, request.logprobs
        self._roots[row] = ROOT if self._share_prefixes else next(self._private_roots)
        self._match_prefix(row, length)
        if self._count_spare_slots() < 0:
            self._preempt_youngest()
            self._is_blocked = True
            return None
        self._uniforms[row, start - 1 : limit - 1] = request.generate_uniforms(limit - start)
        self._temperatures[row] = request.parameters.temperature
        return request

    def _schedule_decodes(self) -> Indices:
        rows = np.flatnonzero(self._is_decoding)
        if self._states:  # a row whose state was evicted resumes from an earlier one, as a span
            rows = rows[self._states.rows[self.slot_table[rows, self.lengths[rows] - 2]] > 0]
        positions = self.lengths[rows] - 1
        parents = self.slot_table[rows, positions - 1].astype(np.int64)
        self.slot_table[rows, positions] = slots = self.cache.append_tokens(parents, self.token_ids[rows, positions])
        self._table_updates.append(rows * self._max_length + positions)
        self._cached_lengths[rows] += 1
        self._last_passes[slots] = self._pass_index
        return rows

    def _schedule_span(self, request: Request, budget: int, draft_budget: int) -> tuple[Span, int]:
        """Return the request's span, and how many tokens it adds to the pass."""
        row, draft = request.row, request.draft_token_ids
        self._is_decoding[row] = False
        length = stop = int(self.lengths[row])
        self._match_prefix(row, length)
        start = matched = min(int(self._cached_lengths[row]), length - 1)  # logits are not cached
        if self._states:
            start = self._states.find_resume_position(self.get_slots(row)[:start])
        budget += self._count_scheduled(row, start, length)
        if 0 < len(draft) <= min(draft_budget, budget - (length - start), self._count_spare_slots()):
            stop += len(draft)
            self.token_ids[row, length:stop] = draft
            self._match_prefix(row, stop)
        stop = min(stop, start + budget)
        token_count = stop - start - self._count_scheduled(row, start, stop)
        if (cached := int(self._cached_lengths[row])) < stop:
            self._extend_path(row, self.cache.allocate_path(self._get_last_slot(row), self.token_ids[row, cached:stop]))
        self._last_passes[self.slot_table[row, start:stop]] = self._pass_index
        # A draft may be rejected; an equal prompt will run its last token again; and others may branch at `matched`.
        candidates = (length - 1,) if length > request.prompt_length else (length - 2, matched - 1)
        checkpoints = tuple(position for position in candidates if start <= position < stop - 1)
        return Span(request, start, stop, max(0, stop - length + 1), checkpoints), token_count

    def _count_scheduled(self, row: int, start: int, stop: int) -> int:
        """How many of these positions the pass already computes for another request."""
        slots = self.slot_table[row, start : min(stop, self._cached_lengths[row])]
        return int(np.count_nonzero(self._last_passes[slots] == self._pass_index))

    def _get_last_slot(self, row: int) -> int:
        cached = self._cached_lengths[row]
        return int(self.slot_table[row, cached - 1] if cached else self._roots[row])

    def _match_prefix(self, row: int, stop: int) -> None:
        token_ids = self.token_ids[row, self._cached_lengths[row] : stop]
        self._extend_path(row, self.cache.match_prefix(self._get_last_slot(row), token_ids))

    def _extend_path(self, row: int, slots: Indices) -> None:
        start = self._cached_lengths[row]
        self._cached_lengths[row] = stop = start + len(slots)
        self.slot_table[row, start:stop] = slots
        self._table_updates.append(row * self._max_length + np.arange(start, stop))

    def _build_batch(self, decode_rows: Indices, spans: list[Span]) -> Batch:
        """A step is one position of one request. Steps that have the same slot become one token."""
        ranges = [(span.request.row * self._max_length, span) for span in spans]
        decodes = decode_rows * self._max_length + self.lengths[decode_rows] - 1
        steps = np.concatenate((decodes, *(base + np.arange(span.start, span.stop) for base, span in ranges)))
        is_sampled = np.concatenate(
            (
                np.ones(len(decodes), bool),
                *(np.arange(span.start, span.stop) >= span.stop - span.sample_count for span in spans),
            )
        )
        table, samples = self.slot_table.reshape(-1), steps[is_sampled]
        ordered = np.concatenate((samples, steps[~is_sampled]))
        distinct_slots, first_indices = np.unique(table[ordered], return_index=True)
        tokens = ordered[np.sort(first_indices)]
        token_indices = np.argsort(np.argsort(first_indices))[np.searchsorted(distinct_slots, table[steps])]
        rows, positions = np.divmod(tokens, self._max_length)
        updates, self._table_updates = np.concatenate(self._table_updates), []
        return Batch(
            tokens=np.stack((self.token_ids[rows, positions], positions, table[tokens], rows)),
            logit_count=int(np.count_nonzero(first_indices < len(samples))),
            logit_indices=token_indices[is_sampled],
            temperatures=self._temperatures[samples // self._max_length],
            uniforms=self._uniforms.reshape(-1)[samples],
            slot_table=self.slot_table,
            table_updates=np.stack((updates, table[updates])),
            steps=self._plan_recurrence(self._states, steps, token_indices, spans) if self._states else _NO_STEPS,
            decode_rows=decode_rows,
            spans=spans,
        )

    def _plan_recurrence(
        self, states: StateCache, steps: Indices, token_indices: Indices, spans: list[Span]
    ) -> Indices:
        """Each span, and each decode as a span of one step, continues from a state that an earlier pass stored."""
        table = self.slot_table.reshape(-1)
        span_lengths = [span.stop - span.start for span in spans]
        decode_count = len(steps) - sum(span_lengths)
        lengths = np.array([1] * decode_count + span_lengths)
        starts = np.cumsum(lengths) - lengths
        sources = np.where(steps[starts] % self._max_length, table[steps[starts] - 1], ROOT).astype(np.int64)
        checkpoints = [
            first + position - span.start
            for span, first in zip(spans, starts[decode_count:], strict=True)
            for position in span.checkpoints
        ]
        stored = np.concatenate((starts + lengths - 1, np.array(checkpoints, np.int64)))
        rows, positions = np.divmod(steps[stored], self._max_length)
        is_transient = positions >= self._prompt_lengths[rows]
        source_rows, stored_rows = states.assign_rows(sources, table[steps[stored]].astype(np.int64), is_transient)
        target_rows = np.zeros_like(steps)
        np.maximum.at(target_rows, stored, stored_rows)
        offsets = np.arange(len(steps)) - np.repeat(starts, lengths)
        plan = np.stack((token_indices, offsets, np.repeat(source_rows, lengths), target_rows))
        # A span is redundant if an earlier one has the same tokens, and it stores no state.
        _, distinct = np.unique(sources * len(steps) + token_indices[starts + lengths - 1], return_index=True)
        is_needed = np.add.reduceat(target_rows, starts) > 0
        is_needed[distinct] = True
        return plan[:, np.repeat(is_needed, lengths)]
