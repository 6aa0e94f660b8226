"""The backend for the CPU, MPS, and CUDA without Triton. Attention gathers the keys of each tile from the cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from searchtune.inference.backend import RMSNorm
from searchtune.inference.batch import Batch
from searchtune.inference.kv_cache import KVCache
from searchtune.models.attention import AttentionLayout, Indices, ScoreOptions
from searchtune.models.attention.sdpa import MIN_TILE_WIDTH, Tile, Tiler, attend_tiles, select_blocks, split_queries
from searchtune.models.causal_lm import CausalLM
from searchtune.models.gated_delta_net import SegmentBatch, apply_convolution, apply_delta_rule

GATHER_BYTES = {"cpu": 2**22}  # keys and values copied at a time; on a CPU they should stay in its cache
DEFAULT_GATHER_BYTES = 2**29


class TorchBackend:
    def __init__(self, causal_lm: CausalLM, cache: KVCache, batch: Batch) -> None:
        self._causal_lm, self._cache, self._batch = causal_lm, cache, batch
        self.logit_count, self._slots = batch.logit_count, causal_lm.to_tensor(batch.tokens[2])
        self._tilings: dict[tuple[AttentionLayout, int], tuple[list[Tile], Tensor, Tensor]] = {}

    def normalize(
        self, inputs: Tensor, norm: RMSNorm, update: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        groups = (inputs if update is None else inputs.add_(update)).unflatten(-1, (-1, len(norm.weight)))
        if norm.offset:
            outputs = rms_norm(groups.float(), norm.weight.shape, norm.weight.float() + norm.offset, norm.epsilon)
        else:
            outputs = rms_norm(groups, norm.weight.shape, norm.weight, norm.epsilon)
        outputs = outputs.flatten(-2).to(inputs.dtype)
        return outputs if gate is None else outputs.mul_(silu(gate))

    def apply_silu_and_mul(self, inputs: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, dim=1)
        return silu(gate).mul_(up)

    def multiply_grouped(self, inputs: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
        grouped = inputs[order // (len(order) // len(inputs))].split_with_sizes(offsets.diff().tolist())
        outputs = torch.cat([linear(rows, weights[expert]) for expert, rows in enumerate(grouped) if len(rows)])
        return torch.empty_like(outputs).index_copy_(0, order, outputs)

    def attend(
        self,
        layer_index: int,
        projections: tuple[Tensor, Tensor, Tensor],
        rotation: tuple[Tensor, Tensor],
        norms: tuple[RMSNorm, RMSNorm] | None,
        scale: float,
        logits_only: bool,
    ) -> Tensor:
        queries, keys, values = projections
        if norms:
            queries, keys = self.normalize(queries, norms[0]), self.normalize(keys, norms[1])
        queries, keys = _apply_rotary_embedding(torch.cat((queries, keys), dim=1), *rotation).tensor_split(
            [queries.shape[1]], dim=1
        )
        query_count = max(1, self.logit_count) if logits_only else None
        return self.cache_and_attend(layer_index, queries[:query_count], keys, values, ScoreOptions(scale))

    def cache_and_attend(
        self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        # Written before any is read, so a request can use a prefix that another computes in this same pass.
        [pool] = self._cache.pools[layer_index]
        table = pool.index_copy_(0, self._slots, torch.stack((keys, values), dim=1)).flatten(0, 2)
        layout = self._causal_lm.model_config.attention_layouts[layer_index]
        tiles, order, inverse = self._get_tiling(layout, len(queries))
        if index := options.index:
            block_keys = self._cache.store_token_values(layer_index, self._slots, index.block_keys)
            index = replace(index, queries=index.queries[order], block_keys=block_keys)
            tiles = select_blocks(tiles, index, layout.kv_head_count)
        contexts = (table.index_select(0, tile.keys) for tile in tiles)
        return attend_tiles(queries.index_select(0, order), tiles, contexts, options).index_select(0, inverse)

    def gather_history(self, owner: object, values: Tensor, lags: range) -> Tensor:
        pool, tensor = self._cache.store_token_values(owner, self._slots, values), self._causal_lm.to_tensor
        _, positions, _, rows = self._batch.tokens
        positions = positions - np.array(lags)[:, None]
        slots = self._batch.slot_table[rows, np.maximum(positions, 0)]
        return pool[tensor(slots)].masked_fill_(tensor(positions < 0)[..., None], 0)

    def run_recurrence(self, module: Any, inputs: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
        tail_pool, state_pool = self._cache.pools[module.layer_idx]
        source_rows, windows, tail_rows, tail_windows = self._convolution_plan
        table = torch.cat((inputs, tail_pool[source_rows].flatten(0, 1)))
        tail_pool[tail_rows] = table[tail_windows]
        mixed = apply_convolution(table, windows, module.conv1d.weight)
        states, outputs = state_pool[source_rows], inputs.new_empty(len(inputs), module.value_dim)
        for segments, steps, tokens, stored, target_rows in self._recurrence_plan:
            outputs[tokens], final_states = apply_delta_rule(
                module, mixed[steps], decays[tokens], betas[tokens], states[segments.sources], segments
            )
            states[segments.sources], state_pool[target_rows] = final_states, final_states[stored]
        return outputs

    @cached_property
    def _convolution_plan(self) -> list[Tensor]:
        """Windows index a table of the pass's tokens, followed by each span's last inputs before it."""
        tokens, offsets, sources, targets = self._batch.steps
        tail_length = self._causal_lm.config.linear_conv_kernel_dim - 1
        lags, spans = np.arange(tail_length, -1, -1)[:, None], np.cumsum(offsets == 0) - 1
        carried = self._batch.tokens.shape[1] + (spans + 1) * tail_length + offsets - lags
        windows = np.where(offsets >= lags, tokens[np.maximum(np.arange(len(tokens)) - lags, 0)], carried)
        plan = sources[offsets == 0], windows, targets[targets > 0], windows[1:, targets > 0].T
        return list(map(self._causal_lm.to_tensor, plan))

    @cached_property
    def _recurrence_plan(self) -> list[tuple[SegmentBatch, Tensor, Tensor, Tensor, Tensor]]:
        """Spans are cut after each state to store. The nth segments of all spans run together."""
        tokens, offsets, _, targets = self._batch.steps
        starts = np.flatnonzero((offsets == 0) | (np.roll(targets, 1) > 0))
        stops, spans = np.append(starts[1:], len(tokens)), np.cumsum(offsets[starts] == 0) - 1
        depths = np.arange(len(starts)) - np.searchsorted(spans, spans)
        plan = []
        for depth in range(depths.max() + 1):
            first, last = starts[depths == depth], stops[depths == depth]
            steps, rows = np.concatenate(list(map(np.arange, first, last))), targets[last - 1]
            segments = SegmentBatch(last - first, spans[depths == depth], self._causal_lm.device_context.device)
            indices = steps, tokens[steps], np.flatnonzero(rows), rows[rows > 0]
            steps_tensor, tokens_tensor, stored, target_rows = map(self._causal_lm.to_tensor, indices)
            plan.append((segments, steps_tensor, tokens_tensor, stored, target_rows))
        return plan

    def _get_tiling(self, layout: AttentionLayout, token_count: int) -> tuple[list[Tile], Tensor, Tensor]:
        """Tiles for the first `token_count` tokens, the order of their queries, and its inverse."""
        if (layout, token_count) not in self._tilings:
            _, positions, _, rows = self._batch.tokens[:, :token_count]
            order = np.lexsort((positions, rows))
            bounds = [0, *(np.flatnonzero(np.diff(rows[order])) + 1).tolist(), token_count]
            spans = [order[start:stop] for start, stop in pairwise(bounds)]
            spans.sort(key=lambda span: (len(span), -positions[span[-1]]))
            order = np.concatenate(spans)
            tensor = self._causal_lm.to_tensor
            tiles = list(self._build_tiles(layout, spans))
            self._tilings[layout, token_count] = tiles, tensor(order), tensor(np.argsort(order))
        return self._tilings[layout, token_count]

    def _build_tiles(self, layout: AttentionLayout, spans: list[Indices]) -> Iterator[Tile]:
        """Spans of one width, such as single tokens or the same draft, share tiles. A long span is cut into several."""
        causal_lm, (_, positions, _, rows) = self._causal_lm, self._batch.tokens
        tiler, window = Tiler.from_layout(layout, causal_lm.device_context), layout.window or causal_lm.context_tokens
        slot_bytes = prod(layout.slot_shape) * causal_lm.device_context.dtype.itemsize
        gather_slots = GATHER_BYTES.get(causal_lm.device_context.device.type, DEFAULT_GATHER_BYTES) // slot_bytes
        for width, equal_spans in groupby(spans, len):
            remaining = np.stack(list(equal_spans))
            while len(remaining):
                depth = min(int(positions[remaining[0, -1]]) + 1, window + width)
                tokens, remaining = np.split(
                    remaining, [max(1, gather_slots // depth) if width <= MIN_TILE_WIDTH else 1]
                )
                for start, stop in split_queries(width, min(depth, window)):
                    query_positions = positions[tokens[:, start:stop]]
                    first, last = np.maximum(query_positions[:, :1] - window + 1, 0), query_positions[:, -1:]
                    key_positions = first + np.arange((last - first).max() + 1)
                    is_visible = key_positions[:, None] <= query_positions[:, :, None]
                    if layout.window:
                        is_visible &= key_positions[:, None] > query_positions[:, :, None] - window
                    # Padding repeats a written slot: a mask would not hide a NaN.
                    keys = self._batch.slot_table[rows[tokens[:, :1]], np.minimum(key_positions, last)]
                    yield tiler.build_tile(keys.astype(np.int64), is_visible)


def _apply_rotary_embedding(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to `heads` [tokens, heads, head_dim] in place."""
    rotated, half = heads[..., : cos.shape[1]], cos.shape[1] // 2
    paired = rotated.roll(half, dims=-1)
    paired[..., :half].neg_()
    rotated.mul_(cos[:, None]).addcmul_(paired, sin[:, None])
    return heads
