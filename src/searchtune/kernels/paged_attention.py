"""Causal attention that reads a paged KV cache in place. A page holds one token.

Decode splits each context into chunks. The cache is a trie, so queries that have the same slot at the end of a chunk
share all of it, and one program reads that chunk for all of them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_CHUNK_TOKENS = 256
MAX_CHUNKS = 32
MAX_DECODE_PROGRAMS = 4096
LOG2_E = tl.constexpr(1.4426950408889634)
HEADER_SIZE = tl.constexpr(5)  # of a work item: query count, table row, chunk index, first key, end of keys


@dataclass(frozen=True)
class TileConfig:
    rows: int
    """Queries times the query heads of one KV head."""
    keys: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class AttentionConfig:
    head_count: int
    kv_head_count: int
    head_dim: int
    decode: TileConfig
    prefill: TileConfig
    tile_queries: int
    """The most queries in a row of `prefill_tiles`. Several programs share a row if `prefill` has fewer."""
    window: int | None

    @classmethod
    def from_shapes(
        cls, head_count: int, kv_head_count: int, head_dim: int, dtype: torch.dtype, window: int | None = None
    ) -> "AttentionConfig":
        """Tiles fit the 99 KB of shared memory of sm_86 and sm_89."""
        group_size = triton.next_power_of_2(head_count // kv_head_count)
        is_wide = head_dim * dtype.itemsize > 256
        key_count = max(16, min(64, 2**14 // (triton.next_power_of_2(head_dim) * dtype.itemsize)))
        decode = TileConfig(max(16, group_size, min(32, 8 * group_size)), key_count, 4, 3)
        prefill = TileConfig(max(group_size, 2 * key_count), key_count, 4 if is_wide else 8, 3)
        return cls(
            head_count, kv_head_count, head_dim, decode, prefill, prefill.rows // (head_count // kv_head_count), window
        )

    def count_queries(self, tile: TileConfig) -> int:
        return tile.rows // (self.head_count // self.kv_head_count)

    def get_launch_options(self, tile: TileConfig) -> dict[str, int]:
        return {
            "HEADS": self.head_count,
            "KV_HEADS": self.kv_head_count,
            "HEAD_DIM": self.head_dim,
            "BLOCK_DIM": max(16, triton.next_power_of_2(self.head_dim)),
            "BLOCK_ROWS": tile.rows,
            "BLOCK_KEYS": tile.keys,
            "WINDOW": self.window or 0,
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
        }


@dataclass(frozen=True)
class DecodePlan:
    """Computed once a pass, and used by every layer."""

    items: Tensor
    """[queries * MAX_CHUNKS, HEADER_SIZE + queries of an item]"""
    item_count: Tensor
    chunk_counts: Tensor
    """[queries]"""
    positions: Tensor


@triton.jit(do_not_specialize=["query_count"])
def _plan_decode_kernel(
    table_rows, positions, slot_table, items, item_count, chunk_counts, query_count, table_stride,
    MIN_CHUNK: tl.constexpr, CHUNKS: tl.constexpr, MEMBERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query, chunk = tl.program_id(0), tl.program_id(1)
    indices = tl.arange(0, BLOCK)
    all_positions = tl.load(positions + indices, mask=indices < query_count, other=-1)
    chunk_size = tl.maximum(tl.cdiv(tl.max(all_positions, 0) + 1, CHUNKS * MIN_CHUNK), 1) * MIN_CHUNK
    position = tl.load(positions + query)
    if chunk == 0:
        tl.store(chunk_counts + query, tl.cdiv(position + 1, chunk_size))
    if chunk * chunk_size <= position:
        last, row = (chunk + 1) * chunk_size - 1, tl.load(table_rows + query)
        all_rows = tl.load(table_rows + indices, mask=indices < query_count, other=0)
        last_slots = tl.load(slot_table + all_rows * table_stride + last, mask=all_positions >= last, other=-1)
        last_slot = tl.load(slot_table + row * table_stride + last, mask=position >= last, other=-2)
        shares = (last_slots == last_slot) | (indices == query)
        rank = tl.sum((shares & (indices < query)).to(tl.int32), 0)
        if rank % MEMBERS == 0:
            item = items + tl.atomic_add(item_count, 1) * (HEADER_SIZE + MEMBERS)
            members = tl.cumsum(shares.to(tl.int32), 0) - 1 - rank
            is_member = shares & (members >= 0) & (members < MEMBERS)
            tl.store(item + HEADER_SIZE + members, indices, mask=is_member)
            tl.store(item, tl.sum(is_member.to(tl.int32), 0))
            tl.store(item + 1, row)
            tl.store(item + 2, chunk)
            tl.store(item + 3, chunk * chunk_size)
            tl.store(item + 4, tl.minimum(last, position) + 1)


@triton.jit
def _attend_rows(
    queries, head_indices, is_valid, query_positions, address, kv_head, slots, start, stop, scale,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Attend to positions [start, stop). Return the output and the base-2 log of each row's softmax denominator."""
    dims = tl.arange(0, BLOCK_DIM)
    query_mask = is_valid[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + head_indices[:, None] * HEAD_DIM + dims[None, :], mask=query_mask, other=0.0)
    pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(queries.dtype.element_ty)), 16) + kv_head * HEAD_DIM
    if WINDOW:
        start = tl.maximum(start, tl.min(tl.where(is_valid, query_positions, 2**30), 0) - WINDOW + 1)
    # The maximum starts finite, since a window may mask all keys of a block.
    maximum, total = tl.full([BLOCK_ROWS], -1e30, tl.float32), tl.zeros([BLOCK_ROWS], tl.float32)
    output = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first in range(start, stop, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        in_range = positions < stop
        block_slots = tl.load(slots + positions, mask=in_range, other=0).to(tl.int64)
        pointers = pool + block_slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims[None, :]
        mask = in_range[:, None] & (dims < HEAD_DIM)[None, :]
        keys = tl.load(pointers, mask=mask, other=0.0)
        values = tl.load(pointers + KV_HEADS * HEAD_DIM, mask=mask, other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:  # tanh, from exp2 of a value that is never positive
            decay = tl.exp2(tl.abs(scores) * (-2 / SOFTCAP))
            scores = tl.where(scores < 0, -SOFTCAP * LOG2_E, SOFTCAP * LOG2_E) * (1 - decay) / (1 + decay)
        if WINDOW:
            scores = tl.where(positions[None, :] > query_positions[:, None] - WINDOW, scores, float("-inf"))
        if CAUSAL:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, float("-inf"))
        else:
            scores = tl.where(in_range[None, :], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, correction = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        total = total * correction + tl.sum(weights, 1)
        output = tl.dot(weights.to(values.dtype), values, output * correction[:, None], input_precision="ieee")
        maximum = new_maximum
    if WINDOW:
        total = tl.where(total > 0, total, 1.0)
    return output / total[:, None], maximum + tl.log2(total)


@triton.jit
def _weigh_sink(sinks, heads, log_sum):
    """The sink's share of the softmax denominator, relative to 2 ** `log_sum`."""
    return tl.exp2(tl.minimum(tl.load(sinks + heads).to(tl.float32) * LOG2_E - log_sum, 100.0))


@triton.jit
def _decode_kernel(
    queries, address, slot_table, positions, items, item_count, partials, log_sums, scale, table_stride,
    CHUNKS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    for index in range(tl.program_id(0), tl.load(item_count) * KV_HEADS, tl.num_programs(0)):
        item, kv_head = items + index // KV_HEADS * (HEADER_SIZE + BLOCK_ROWS // GROUP), index % KV_HEADS
        is_valid = rows // GROUP < tl.load(item)
        tokens = tl.load(item + HEADER_SIZE + rows // GROUP, mask=is_valid, other=0)
        head_indices = tokens * HEADS + kv_head * GROUP + rows % GROUP
        output, log_sum = _attend_rows(
            queries, head_indices, is_valid, tl.load(positions + tokens), address, kv_head,
            slot_table + tl.load(item + 1) * table_stride, tl.load(item + 3), tl.load(item + 4), scale,
            KV_HEADS, HEAD_DIM, BLOCK_DIM, BLOCK_ROWS, BLOCK_KEYS, False, WINDOW, SOFTCAP,
        )  # fmt: skip
        targets = head_indices * CHUNKS + tl.load(item + 2)
        mask = is_valid[:, None] & (dims < HEAD_DIM)[None, :]
        tl.store(partials + targets[:, None] * HEAD_DIM + dims[None, :], output, mask=mask)
        tl.store(log_sums + targets, log_sum, mask=is_valid)


@triton.jit
def _merge_kernel(
    partials, log_sums, chunk_counts, sinks, outputs,
    CHUNKS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    head_index, chunks, dims = tl.program_id(0), tl.arange(0, CHUNKS), tl.arange(0, BLOCK_DIM)
    is_valid, sources = chunks < tl.load(chunk_counts + head_index // HEADS), head_index * CHUNKS + chunks
    log_sum = tl.load(log_sums + sources, mask=is_valid, other=-1e30)
    mask = is_valid[:, None] & (dims < HEAD_DIM)[None, :]
    partial = tl.load(partials + sources[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += _weigh_sink(sinks, head_index % HEADS, tl.max(log_sum, 0))
    output = tl.sum(partial * weights[:, None], 0) / total
    tl.store(outputs + head_index * HEAD_DIM + dims, output, mask=dims < HEAD_DIM)


@triton.jit
def _prefill_kernel(
    queries, address, slot_table, tiles, sinks, outputs, scale, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 4, tl.program_id(0) % KV_HEADS
    offset = tl.program_id(1) * (BLOCK_ROWS // GROUP)
    token_count = tl.minimum(tl.load(tile) - offset, BLOCK_ROWS // GROUP)
    if token_count > 0:
        rows, dims, first_position = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM), tl.load(tile + 3) + offset
        is_valid = rows // GROUP < token_count
        head_indices = (tl.load(tile + 2) + offset + rows // GROUP) * HEADS + kv_head * GROUP + rows % GROUP
        output, log_sum = _attend_rows(
            queries, head_indices, is_valid, first_position + rows // GROUP, address, kv_head,
            slot_table + tl.load(tile + 1) * table_stride, 0, first_position + token_count, scale,
            KV_HEADS, HEAD_DIM, BLOCK_DIM, BLOCK_ROWS, BLOCK_KEYS, True, WINDOW, SOFTCAP,
        )  # fmt: skip
        if sinks is not None:
            output /= 1 + _weigh_sink(sinks, head_indices % HEADS, log_sum)[:, None]
        mask = is_valid[:, None] & (dims < HEAD_DIM)[None, :]
        tl.store(outputs + head_indices[:, None] * HEAD_DIM + dims[None, :], output, mask=mask)


def plan_decode(table_rows: Tensor, positions: Tensor, slot_table: Tensor, config: AttentionConfig) -> DecodePlan:
    """Group the queries by shared chunk. `table_rows` and `positions` are [queries]; position -1 marks padding."""
    query_count, member_count = len(positions), config.count_queries(config.decode)
    plan = DecodePlan(
        positions.new_empty(query_count * MAX_CHUNKS, HEADER_SIZE.value + member_count),
        positions.new_zeros(1),
        torch.empty_like(positions),
        positions,
    )
    _plan_decode_kernel[query_count, MAX_CHUNKS](
        table_rows, positions, slot_table, plan.items, plan.item_count, plan.chunk_counts, query_count,
        slot_table.stride(0), MIN_CHUNK_TOKENS, MAX_CHUNKS, member_count, max(256, triton.next_power_of_2(query_count)),
    )  # fmt: skip
    return plan


def attend_paged(
    queries: Tensor,
    address: Tensor,
    slot_table: Tensor,
    plan: DecodePlan,
    prefill_tiles: Tensor,
    scale: float,
    config: AttentionConfig,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`queries` is [tokens, heads, head_dim], with those of `plan` first. The pool is [slots, 2, kv_heads, head_dim].

    A row of `prefill_tiles` is (token count, table row, first token index, first position).
    """
    outputs, stride, scale = torch.empty_like(queries), slot_table.stride(0), scale * LOG2_E.value
    head_count = len(plan.chunk_counts) * config.head_count
    partials = queries.new_empty(head_count, MAX_CHUNKS, config.head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(head_count, MAX_CHUNKS, dtype=torch.float32)
    options = config.get_launch_options(config.decode)
    _decode_kernel[(min(len(plan.items) * config.kv_head_count, MAX_DECODE_PROGRAMS),)](
        queries, address, slot_table, plan.positions, plan.items, plan.item_count, partials, log_sums, scale, stride,
        MAX_CHUNKS, SOFTCAP=softcap or 0.0, **options,
    )  # fmt: skip
    _merge_kernel[(head_count,)](
        partials, log_sums, plan.chunk_counts, sinks, outputs, MAX_CHUNKS, config.head_count, config.head_dim,
        options["BLOCK_DIM"],
    )  # fmt: skip
    if len(prefill_tiles):
        part_count = triton.cdiv(config.tile_queries, config.count_queries(config.prefill))
        _prefill_kernel[len(prefill_tiles) * config.kv_head_count, part_count](
            queries, address, slot_table, prefill_tiles, sinks, outputs, scale, stride, SOFTCAP=softcap or 0.0,
            **config.get_launch_options(config.prefill),
        )  # fmt: skip
    return outputs
