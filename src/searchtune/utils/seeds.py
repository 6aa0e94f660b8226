"""Random number generators derived from a seed and a position in the run, so that resuming needs no RNG state."""

from functools import lru_cache
from random import Random


def create_rng(*seed_parts: int | str) -> Random:
    return Random(repr(seed_parts))


def get_row_index(seed: int, sample_index: int, row_count: int) -> int:
    """The dataset row of the run's sample number `sample_index`. The rows are reshuffled every epoch."""
    epoch, offset = divmod(sample_index, row_count)
    return _get_epoch_permutation(seed, epoch, row_count)[offset]


def get_batch_indices(seed: int, step: int, batch_size: int, row_count: int) -> list[int]:
    """The dataset rows of `step`, which starts at 1. A batch can span two epochs."""
    return [get_row_index(seed, index, row_count) for index in range((step - 1) * batch_size, step * batch_size)]


@lru_cache(maxsize=4)
def _get_epoch_permutation(seed: int, epoch: int, row_count: int) -> list[int]:
    return create_rng(seed, "epoch", epoch).sample(range(row_count), row_count)
