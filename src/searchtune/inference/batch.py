"""The scheduler's output: the inputs of one model runner pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from searchtune.inference.request import Request
from searchtune.models.attention import Indices


@dataclass(frozen=True)
class Span:
    """The positions [start, stop) of one request."""

    request: Request
    start: int
    stop: int
    sample_count: int
    """A token is sampled after each of this many last positions."""
    checkpoints: tuple[int, ...]
    """Positions after which a recurrent state is cached, besides the last."""


@dataclass(frozen=True)
class Batch:
    tokens: Indices
    """[4, tokens]: id, position, slot and row of the slot table. No slot occurs twice."""
    logit_count: int
    """The first tokens, which need logits."""
    logit_indices: Indices
    """[samples]: one for each of `decode_rows`, then those of each span."""
    temperatures: NDArray[np.float32]
    uniforms: NDArray[np.float32]
    slot_table: NDArray[np.int32]
    """[rows, max_length]: the slot of each position of each running request."""
    table_updates: Indices
    """[2, updates]: the flat indices of `slot_table` that changed since the last pass, and their values."""
    steps: Indices
    """For recurrent layers, [4, steps]: token index, offset in the span, source state row, target state row or 0."""
    decode_rows: Indices
    spans: list[Span]
