"""The backend for CUDA. Its inputs are static buffers of a padded size, so that a CUDA graph can replay a pass."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from searchtune.inference.backend import RMSNorm
from searchtune.inference.batch import Batch
from searchtune.inference.kv_cache import KVCache
from searchtune.kernels import elementwise, gated_delta_net, grouped_matmul, paged_attention
from searchtune.kernels.paged_attention import AttentionConfig
from searchtune.models.attention import AttentionLayout, Indices, ScoreOptions

MIN_SAMPLES = 8
MIN_SAMPLES_WITH_PREFILL = 64
MIN_PREFILL_TOKENS = 128
MIN_SPARE_TILES = 16


class Bucket(NamedTuple):
    """The padded sizes of a pass. Each bucket has one CUDA graph."""

    sample_count: int
    """Also of the tokens that need logits, and of recurrent spans."""
    prefill_count: int
    tile_count: int
    step_count: int

    @classmethod
    def from_batch(cls, batch: Batch, tile_count: int, tile_queries: int) -> "Bucket":
        prefill_count = batch.tokens.shape[1] - batch.logit_count
        span_count = int(np.count_nonzero(batch.steps[1] == 0))
        # Beside a prefill, padded samples cost little, and fewer graphs are captured.
        minimum = MIN_SAMPLES_WITH_PREFILL if prefill_count else MIN_SAMPLES
        sample_count = _round_up(max(len(batch.logit_indices), span_count), minimum, 2 if prefill_count else 1)
        if prefill_count:
            prefill_count = _round_up(prefill_count, MIN_PREFILL_TOKENS, 4)
            full_tiles = -(-prefill_count // tile_queries)
            tile_count = full_tiles + _round_up(tile_count - full_tiles, MIN_SPARE_TILES, 1)
        step_count = _round_up(batch.steps.shape[1], sample_count + prefill_count, 1) if span_count else 0
        return cls(sample_count, prefill_count, tile_count, step_count)


def _round_up(count: int, minimum: int, steps_per_doubling: int) -> int:
    """To a multiple of `minimum`, with at most `steps_per_doubling` values between two powers of two."""
    unit = minimum
    while count > 2 * steps_per_doubling * unit:
        unit *= 2
    return max(1, -(-count // unit)) * unit


def build_attention_configs(layouts: dict[int, AttentionLayout], dtype: torch.dtype) -> dict[int, AttentionConfig]:
    """By layer index. All layers share the prefill tiles, which have the largest size that any of them computes."""
    configs = {
        index: AttentionConfig.from_shapes(
            layout.head_count, layout.kv_head_count, layout.head_dim, dtype, layout.window
        )
        for index, layout in layouts.items()
    }
    tile_queries = max(config.tile_queries for config in configs.values())
    return {index: replace(config, tile_queries=tile_queries) for index, config in configs.items()}


def build_prefill_tiles(batch: Batch, tile_queries: int) -> Indices:
    """[tiles, 4]: token count, table row, first index among the prefill tokens, and first position."""
    _, positions, _, rows = batch.tokens[:, batch.logit_count :]
    if not len(rows):
        return np.zeros((0, 4), np.int64)
    indices = np.arange(len(rows))
    starts_run = (np.diff(rows, prepend=-1) != 0) | (np.diff(positions, prepend=-1) != 1)
    offsets = indices - np.maximum.accumulate(indices * starts_run)
    starts = np.flatnonzero(offsets % tile_queries == 0)
    tiles = np.stack((np.diff(starts, append=len(rows)), rows[starts], starts, positions[starts]), axis=1)
    return tiles[np.argsort(-tiles[:, 3], kind="stable")]  # longest first, to balance the multiprocessors


class StaticInputs:
    """A bucket's inputs, as views of one buffer that a single copy fills."""

    def __init__(self, bucket: Bucket, device: torch.device) -> None:
        self.bucket, samples = bucket, bucket.sample_count
        shapes = {
            "token_ids": (samples + bucket.prefill_count,),
            "positions": (samples + bucket.prefill_count,),
            "slots": (samples + bucket.prefill_count,),
            "table_rows": (samples + bucket.prefill_count,),
            "logit_indices": (samples,),
            "temperatures": (samples,),
            "uniforms": (samples,),
            "tiles": (bucket.tile_count, 4),
            "steps": (4, bucket.step_count),
            "span_offsets": (samples + 1,),
        }
        sizes = [prod(shape) + -prod(shape) % 4 for shape in shapes.values()]  # Triton specializes on alignment
        self._host_buffer = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device_buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)

        def split_buffer(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split_with_sizes(sizes), strict=True)
            views = {name: part[: prod(shape)].view(shape) for (name, shape), part in parts}
            return views | {name: views[name].view(torch.float32) for name in ("temperatures", "uniforms")}

        self.tensors = split_buffer(self._device_buffer)
        self._arrays = {name: view.numpy() for name, view in split_buffer(self._host_buffer).items()}
        self._host_array = self._host_buffer.numpy()

    def load_batch(self, batch: Batch, tiles: Indices) -> None:
        """Padding has position -1, attends to nothing, and writes to slot 0."""
        arrays, logit_count, prefill_start = self._arrays, batch.logit_count, self.bucket.sample_count
        self._host_array[:] = 0
        arrays["positions"][:] = arrays["steps"][0] = -1
        for name, values in zip(("token_ids", "positions", "slots", "table_rows"), batch.tokens, strict=True):
            arrays[name][:logit_count] = values[:logit_count]
            arrays[name][prefill_start : prefill_start + len(values) - logit_count] = values[logit_count:]
        for name in ("logit_indices", "temperatures", "uniforms"):
            arrays[name][: len(batch.logit_indices)] = getattr(batch, name)
        arrays["tiles"][: len(tiles)] = tiles
        arrays["tiles"][:, 2] += prefill_start
        if step_count := batch.steps.shape[1]:
            arrays["steps"][:, :step_count] = batch.steps
            arrays["steps"][0, :step_count] += (batch.steps[0] >= logit_count) * (prefill_start - logit_count)
            span_starts = np.flatnonzero(batch.steps[1] == 0)
            arrays["span_offsets"][:] = step_count
            arrays["span_offsets"][: len(span_starts)] = span_starts
        self._device_buffer.copy_(self._host_buffer, non_blocking=True)


class TritonBackend:
    apply_silu_and_mul = staticmethod(elementwise.apply_silu_and_mul)
    multiply_grouped = staticmethod(grouped_matmul.multiply_grouped)

    def __init__(
        self, inputs: StaticInputs, cache: KVCache, slot_table: Tensor, configs: dict[int, AttentionConfig]
    ) -> None:
        self._inputs, self._addresses = inputs.tensors, cache.addresses
        self._slot_table, self._configs, self.logit_count = slot_table, configs, inputs.bucket.sample_count
        rows, positions = (self._inputs[name][: self.logit_count] for name in ("table_rows", "positions"))
        self._plans = {
            config: paged_attention.plan_decode(rows, positions, slot_table, config)
            for config in dict.fromkeys(configs.values())
        }

    def normalize(
        self, inputs: Tensor, norm: RMSNorm, update: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        return elementwise.apply_rms_norm(inputs, norm.weight, norm.epsilon, norm.offset, update, gate)

    def attend(
        self,
        layer_index: int,
        projections: tuple[Tensor, Tensor, Tensor],
        rotation: tuple[Tensor, Tensor],
        norms: tuple[RMSNorm, RMSNorm] | None,
        scale: float,
        logits_only: bool,
    ) -> Tensor:
        address, tiles = self._addresses[layer_index, 0], self._inputs["tiles"][: 0 if logits_only else None]
        head_norms = (norms[0].weight, norms[1].weight, norms[0].epsilon, norms[0].offset) if norms else ()
        queries = elementwise.rotate_and_cache(*projections, *rotation, self._inputs["slots"], address, *head_norms)
        return self._attend_cached(layer_index, queries, tiles, ScoreOptions(scale))

    def cache_and_attend(
        self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        pages = torch.stack((keys, values), dim=1).flatten(1)
        elementwise.write_pages(pages, self._inputs["slots"], self._addresses[layer_index, 0])
        return self._attend_cached(layer_index, queries.contiguous(), self._inputs["tiles"], options)

    def gather_history(self, owner: object, values: Tensor, lags: range) -> Tensor:
        raise NotImplementedError("a model with sparse attention needs the torch backend")

    def _attend_cached(self, layer_index: int, queries: Tensor, tiles: Tensor, options: ScoreOptions) -> Tensor:
        address, config = self._addresses[layer_index, 0], self._configs[layer_index]
        return paged_attention.attend_paged(
            queries,
            address,
            self._slot_table,
            self._plans[config],
            tiles,
            options.scale,
            config,
            options.softcap,
            options.sinks,
        )

    def run_recurrence(self, module: Any, inputs: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
        steps, (tail_address, state_address) = self._inputs["steps"], self._addresses[module.layer_idx]
        mixed = gated_delta_net.convolve_spans(inputs, module.conv1d.weight, steps, tail_address)
        return gated_delta_net.apply_delta_rule(
            mixed,
            decays,
            betas,
            steps,
            self._inputs["span_offsets"],
            state_address,
            module.head_k_dim,
            module.head_v_dim,
        )
