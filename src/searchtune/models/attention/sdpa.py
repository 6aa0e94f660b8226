"""Tiled SDPA for any device. Each tile of queries has gathered keys and an additive mask."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from searchtune.models.attention import AttentionLayout, Indices, ScoreOptions, SparseIndex
from searchtune.models.device import DeviceContext
from searchtune.models.prefix_tree import PrefixTree

MIN_TILE_WIDTH = 128
KEY_MULTIPLE = 32
MAX_SAVED_SCORE_KEYS = 2048
# Excludes cuDNN, which builds a graph for each new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Tile:
    """`rows` spans of `width` consecutive queries. Each span has a separate list of keys."""

    rows: int
    width: int
    keys: Tensor
    """Indices into a [tokens * 2 * heads, head_dim] table, ordered [2, rows, heads, keys] to avoid a copy."""
    bias: Tensor


@dataclass(frozen=True)
class Tiler:
    device: torch.device
    dtype: torch.dtype
    kv_head_count: int
    group_size: int

    @classmethod
    def from_layout(cls, layout: AttentionLayout, device_context: DeviceContext) -> "Tiler":
        group_size = layout.head_count // layout.kv_head_count
        return cls(device_context.device, device_context.dtype, layout.kv_head_count, group_size)

    def build_tile(self, keys: Indices, is_visible: NDArray[np.bool_]) -> Tile:
        """`keys` is [rows, keys] and `is_visible` is [rows, width, keys]."""
        rows, width, _ = is_visible.shape
        # Padding limits the number of kernel shapes. It repeats a real key, since the mask would not remove a NaN.
        padding = (0, -keys.shape[1] % KEY_MULTIPLE)
        keys, is_visible = np.pad(keys, ((0, 0), padding), "edge"), np.pad(is_visible, ((0, 0), (0, 0), padding))
        is_masked = ~torch.from_numpy(is_visible).to(self.device)
        bias = torch.zeros_like(is_masked, dtype=self.dtype).masked_fill_(is_masked, -torch.inf)
        if width > 1:
            bias = bias.repeat_interleave(self.group_size, dim=1)
        head_offsets = torch.arange(2 * self.kv_head_count, device=self.device).view(2, 1, -1, 1)
        table_indices = torch.from_numpy(keys * head_offsets.numel()).to(self.device)[:, None] + head_offsets
        return Tile(rows, width, table_indices.flatten(), bias[:, None])


def split_queries(query_count: int, depth: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop). Narrow tiles skip more masked scores but copy more keys, so width grows with `depth`."""
    width = MIN_TILE_WIDTH * (1 + depth // (16 * MIN_TILE_WIDTH))
    return ((start, min(start + width, query_count)) for start in range(0, query_count, width))


class TiledAttentionBackend:
    """A tile's keys are its nodes and the ancestors of its first node, which include all ancestors of its nodes."""

    def __init__(self, tree: PrefixTree, tiler: Tiler, window: int | None = None) -> None:
        self.tiles: list[Tile] = []
        positions = tree.positions
        window = window or len(positions)
        for start, stop in split_queries(len(tree.ids), min(window, int(positions.max()))):
            # A later node of the tile may be shallower, and so have an earlier window.
            is_in_window = positions[:stop] > positions[start:stop].min() - window
            keys = np.flatnonzero((tree.ends[:stop] > start) & is_in_window)
            queries = np.arange(start, stop)[:, None]
            is_visible = (keys <= queries) & (queries < tree.ends[keys])
            if window < len(positions):
                is_visible &= positions[keys] > positions[queries] - window
            self.tiles.append(tiler.build_tile(keys[None], is_visible[None]))
        self._keys = torch.cat([tile.keys for tile in self.tiles])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: ScoreOptions) -> Tensor:
        table = torch.stack((key[0].transpose(0, 1), value[0].transpose(0, 1)), dim=1).flatten(0, 2)
        # One gather for all tiles, since each gather's backward pass allocates a gradient the size of the tree.
        contexts = table.index_select(0, self._keys).split_with_sizes([len(tile.keys) for tile in self.tiles])
        tiles = select_blocks(self.tiles, options.index, key.shape[1]) if options.index else self.tiles
        return attend_tiles(query[0].transpose(0, 1), tiles, contexts, options)[None]


@torch.no_grad()
def select_blocks(tiles: list[Tile], index: SparseIndex, kv_head_count: int) -> list[Tile]:
    """Mask the keys that `index` does not select. Its queries are in tile order, and its keys in table order."""
    selected_tiles = []
    for tile, queries in zip(tiles, index.queries.split([tile.rows * tile.width for tile in tiles]), strict=True):
        key_count = tile.bias.shape[-1]
        if key_count <= index.block_count * index.block_size:
            selected_tiles.append(tile)
            continue
        bias = tile.bias.view(tile.rows, tile.width, -1, key_count)
        is_visible = bias[:, :, 0] == 0
        counts = is_visible.cumsum(dim=2)  # a query's visible keys are its prefix, in order
        blocks = (counts - 1).clamp(min=0) // index.block_size
        tokens = tile.keys.view(2, tile.rows, kv_head_count, key_count)[0, :, 0] // (2 * kv_head_count)
        scores = queries.float().view(tile.rows, -1, queries.shape[-1]) @ index.block_keys[tokens].float().mT
        scores = scores.relu_().unflatten(1, (tile.width, -1)).sum(dim=2)
        scores.masked_fill_(~is_visible | (counts % index.block_size != 0), -torch.inf)
        # `topk` returns a masked key only if it returns every block.
        top_blocks = blocks.gather(2, scores.topk(index.block_count, dim=2).indices)
        is_selected = torch.zeros_like(is_visible).scatter_(2, top_blocks, True).gather(2, blocks)
        is_selected |= blocks == counts[:, :, -1:] // index.block_size
        selected_tiles.append(
            replace(tile, bias=bias.masked_fill(~is_selected[:, :, None], -torch.inf).view_as(tile.bias))
        )
    return selected_tiles


def attend_tiles(queries: Tensor, tiles: list[Tile], contexts: Iterable[Tensor], options: ScoreOptions) -> Tensor:
    """`queries` is [tokens, heads, head_dim] in tile order. `contexts` has each tile's gathered keys and values."""
    _, head_count, head_dim = queries.shape
    parts = queries.split_with_sizes([tile.rows * tile.width for tile in tiles])
    outputs = []
    for tile, part, context in zip(tiles, parts, contexts, strict=True):
        keys, values = context.view(2, tile.rows, -1, tile.bias.shape[-1], head_dim)
        # Query heads that share a KV head are folded into the query axis, so keys are never repeated.
        folded = part.reshape(tile.rows, tile.width, keys.shape[1], -1, head_dim).transpose(1, 2).flatten(2, 3)
        output = _compute_attention(folded, keys, values, tile.bias, options)
        outputs.append(output.unflatten(2, (tile.width, -1)).transpose(1, 2).reshape(-1, head_count, head_dim))
    return torch.cat(outputs)


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, options: ScoreOptions) -> Tensor:
    softcap, sinks = options.softcap, options.sinks
    if not (softcap or sinks is not None or (queries.is_cpu and queries.dtype == torch.bfloat16)):
        with sdpa_kernel(_SDPA_BACKENDS):
            return scaled_dot_product_attention(queries, keys, values, bias, scale=options.scale)

    def compute_with_matmuls() -> Tensor:
        """Saves the scores. In bf16, about three times as fast as the CPU's fused kernel, which runs at fp32 speed."""
        scores = (queries * options.scale) @ keys.transpose(2, 3)
        scores = ((scores / softcap).tanh() * softcap if softcap else scores).add_(bias)
        if sinks is None:
            return scores.softmax(dim=-1) @ values
        rows, kv_head_count, query_count, _ = scores.shape
        sink_scores = sinks.to(scores.dtype).view(1, kv_head_count, -1, 1)
        sink_scores = sink_scores.repeat(rows, 1, query_count // sink_scores.shape[2], 1)
        return torch.cat((scores, sink_scores), dim=-1).softmax(dim=-1)[..., :-1] @ values

    if torch.is_grad_enabled() and keys.shape[2] > MAX_SAVED_SCORE_KEYS:
        recomputed: Tensor = checkpoint(compute_with_matmuls, use_reentrant=False, preserve_rng_state=False)
        return recomputed
    return compute_with_matmuls()
