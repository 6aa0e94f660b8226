"""Filters sets of tasks or conversations, and allocates the rows of a weighted mix among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from searchtune.data.conversations import Transcript
from searchtune.data.decontamination import PromptRow, find_overlapping_rows
from searchtune.data.importers.messages import is_trained
from searchtune.types import Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.funnel import Funnel
from searchtune.utils.readers.rows import pop_field
from searchtune.utils.text import compute_question_key

MixRow = Task | Transcript
DUPLICATE_DROP_REASON = "duplicates"


@dataclass
class RowPool:
    """The rows of one set that have passed all filters so far."""

    name: str
    source: str
    rows: list[MixRow]
    funnel: Funnel
    weight: float | None = None

    def filter_rows(self, get_reason: Callable[[MixRow], str | None]) -> None:
        """Drop the rows for which `get_reason` returns a drop reason, and count them in `funnel`."""
        reasons = [get_reason(row) for row in self.rows]
        for reason in filter(None, reasons):
            self.funnel.record_dropped(reason)
        self.rows = [row for row, reason in zip(self.rows, reasons, strict=True) if not reason]
        self.funnel.accepted_count = len(self.rows)

    def drop_rows(self, rows: Sequence[MixRow], reason: str) -> None:
        object_ids = set(map(id, rows))
        self.filter_rows(lambda row: reason if id(row) in object_ids else None)


def has_canary(row: MixRow) -> bool:
    """Whether `row` has a `canary` field, with which a benchmark opts out of training."""
    return pop_field(dict(row.extra), "canary") is not None


def drop_contaminated_rows(pools: Sequence[RowPool], test_rows: Sequence[PromptRow], test_name: str) -> None:
    contaminated_rows = find_overlapping_rows([row for pool in pools for row in pool.rows], test_rows)
    for pool in pools:
        pool.drop_rows(contaminated_rows, f"in {test_name}")


def drop_duplicates(pools: Sequence[RowPool]) -> None:
    """Keep the first occurrence of a row, in the order of `pools`."""
    first_rows: dict[str, MixRow] = {}

    def get_reason(row: MixRow) -> str | None:
        first_row = first_rows.setdefault(_compute_duplicate_key(row), row)
        return None if first_row is row else DUPLICATE_DROP_REASON

    for pool in pools:
        pool.filter_rows(get_reason)


def allocate_row_counts(pools: Sequence[RowPool], size: int | None) -> list[int]:
    """The number of rows to sample from each pool without replacement, by the largest remainder method.

    A pool's weight defaults to its row count, and `size` to the largest total that the weights allow."""
    weights = [Fraction(str(pool.weight or len(pool.rows))) for pool in pools]
    total_weight = sum(weights)
    if not total_weight:
        raise InputError("no row is left to mix")
    size_limits = [
        (len(pool.rows) * total_weight // weight, pool) for pool, weight in zip(pools, weights, strict=True) if weight
    ]
    max_size, limiting_pool = min(size_limits, key=lambda limit: limit[0])
    size = size or max_size
    if not max_size or size > max_size:
        cause = "no more are left"
        if limiting_pool.weight:
            cause = f"`{limiting_pool.name}` has {len(limiting_pool.rows):,} left"
        raise InputError(f"the mix can have at most {max_size:,} rows, because {cause}; change the size or the weights")
    quotas = [size * weight / total_weight for weight in weights]
    counts = list(map(int, quotas))
    indices_by_remainder = sorted(range(len(pools)), key=lambda index: counts[index] - quotas[index])
    for index in indices_by_remainder[: size - sum(counts)]:
        counts[index] += 1
    return counts


def _compute_duplicate_key(row: MixRow) -> str:
    """The same question with other search conditions, or with another demonstration, is not a duplicate."""
    turns = [
        (message["role"], compute_question_key(message["content"]), message.get("tool_calls"))
        for message in row.messages
    ]
    if isinstance(row, Transcript):
        return compute_fingerprint([turns, list(map(is_trained, row.messages))])
    return compute_fingerprint([turns, row.answerable, row.may_call, sorted(row.hidden_ids), row.extra.get("turns")])
