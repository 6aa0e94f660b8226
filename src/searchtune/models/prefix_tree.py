"""Sequences merged into a prefix tree, so that each distinct token is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from searchtune.models.attention import Indices


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are in depth-first order, so node j is an ancestor of exactly the nodes from j up to `ends[j]`."""

    ids: Indices
    positions: Indices
    ends: Indices
    paths: dict[int, Indices]
    """Maps a sequence's index in the input to the node index of each of its tokens."""

    def get_parents(self) -> Indices:
        """Return each node's parent index, or -1 for a root."""
        parents = np.full(len(self.ids), -1)
        for path in self.paths.values():
            parents[path[1:]] = path[:-1]
        return parents


def pack_prefix_trees(sequences: Sequence[list[int]], max_nodes: int) -> Iterator[PrefixTree]:
    """Pack `sequences` into trees of at most `max_nodes` nodes. A longer sequence forms a separate tree."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    rows = [np.array(sequences[index], dtype=np.int64) for index in order]
    shared_lengths = [0, *(compute_common_prefix_length(first, second) for first, second in pairwise(rows)), 0]
    cumulative_sizes = np.cumsum(
        [len(row) - shared_length for row, shared_length in zip(rows, shared_lengths, strict=False)]
    )
    first = 0
    while first < len(rows):
        shared_lengths[first] = 0
        sizes = cumulative_sizes[first:] - cumulative_sizes[first] + len(rows[first])
        max_count = max(1, int(np.searchsorted(sizes, max_nodes, "right")))
        # The shared prefix at a split is computed twice, so minimize it over trees that are at least half full.
        counts = (count for count in range(max_count, 0, -1) if count == max_count or 2 * sizes[count - 1] >= max_nodes)
        count = min(counts, key=lambda count: shared_lengths[first + count])
        part = slice(first, first + count)
        yield _build_tree(list(zip(order[part], rows[part], shared_lengths[part], strict=True)), int(sizes[count - 1]))
        first += count


def compute_common_prefix_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _build_tree(members: list[tuple[int, Indices, int]], size: int) -> PrefixTree:
    """Each of `members` is a sequence's index, its token ids, and the prefix length shared with its predecessor."""
    tree = PrefixTree(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64), {})
    path: Indices = np.empty(0, np.int64)
    node_count = 0
    for index, ids, shared_length in members:
        path = np.concatenate((path[:shared_length], np.arange(node_count, node_count + len(ids) - shared_length)))
        node_count += len(ids) - shared_length
        tree.ids[path], tree.positions[path], tree.ends[path] = ids, np.arange(len(ids)), node_count
        tree.paths[index] = path
    return tree
