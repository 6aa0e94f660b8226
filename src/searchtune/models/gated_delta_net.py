"""Qwen3.5's Gated DeltaNet over a prefix tree. It ignores attention masks, so its recurrent state is propagated.

The tree is split into segments without branches. Each segment starts from the final state of its parent.
"""

from collections.abc import Callable
from functools import cache, cached_property
from importlib.util import find_spec
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from searchtune.models.attention import Indices
from searchtune.models.compile import can_use_triton
from searchtune.utils.logging import logger

CHUNK_TOKENS = 64


class SegmentBatch:
    """Segments that do not depend on each other, with their tokens concatenated."""

    def __init__(self, lengths: Indices, sources: Indices, device: torch.device) -> None:
        """`sources` has the index of the state from which each segment starts."""
        self._lengths = lengths
        self._device = device
        self.token_count = int(lengths.sum())
        self.sources = torch.from_numpy(sources).to(device)
        self.host_offsets = torch.from_numpy(np.append(0, lengths.cumsum()))
        self.offsets = self.host_offsets.to(device)

    @cached_property
    def padding(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
        """For kernels without variable lengths: groups of (segments, token indices [segments, width]), in which index
        `token_count` is padding; then the indices that restore the order of the tokens and of the segments."""
        order = np.argsort(-self._lengths, kind="stable")
        starts = self.host_offsets.numpy()
        groups = []
        remaining = order
        while len(remaining):
            positions = np.arange(self._lengths[remaining[0]])
            is_similar = 2 * self._lengths[remaining] > len(positions)  # so that less than half is padding
            segments, remaining = remaining[is_similar], remaining[~is_similar]
            is_token = positions < self._lengths[segments, None]
            groups.append((segments, np.where(is_token, starts[segments, None] + positions, self.token_count)))
        token_order = np.argsort(np.concatenate([tokens.ravel() for _, tokens in groups]))[: self.token_count]

        def to_device(indices: Indices) -> Tensor:
            return torch.from_numpy(indices).to(self._device)

        return (
            [(to_device(segments), to_device(tokens)) for segments, tokens in groups],
            to_device(token_order),
            to_device(np.argsort(order)),
        )


class SegmentPlan:
    """One batch of segments for each depth of a tree, whose nodes are in depth-first order."""

    def __init__(self, parents: Indices, kernel_size: int, device: torch.device) -> None:
        child_counts = np.bincount(parents + 1)
        starts_segment = (parents < 0) | (child_counts[parents + 1] > 1)
        starts, segment_indices = np.flatnonzero(starts_segment), starts_segment.cumsum() - 1
        lengths = np.diff(starts, append=len(parents))
        depths = np.zeros(len(starts), np.int64)
        parent_segments = np.where(parents[starts] < 0, -1, segment_indices[parents[starts]])
        for segment in np.flatnonzero(parent_segments >= 0):
            depths[segment] = depths[parent_segments[segment]] + 1
        self.batches = []
        previous_segments = np.array([-1])
        for depth in range(depths.max() + 1):
            segments = np.flatnonzero(depths == depth)
            sources = np.searchsorted(previous_segments, parent_segments[segments])
            self.batches.append(SegmentBatch(lengths[segments], sources, device))
            previous_segments = segments
        order = np.argsort(depths[segment_indices], kind="stable")
        # The convolution reads a table of the tokens and then a row of zeros, which precedes every root.
        predecessors = np.append(np.where(parents < 0, len(parents), parents), len(parents))
        windows = [order]
        while len(windows) < kernel_size:
            windows.insert(0, predecessors[windows[0]])
        self.order, self.inverse_order, self.windows = (
            torch.from_numpy(indices).to(device) for indices in (order, np.argsort(order), np.stack(windows))
        )


def run_gated_delta_net(module: Any, hidden_states: Tensor, *, segment_plan: SegmentPlan, **_: Any) -> Tensor:
    """The layer's forward pass for training. `hidden_states` is [1, tokens, hidden_size]."""
    inputs, plan = hidden_states[0], segment_plan
    mixed = apply_convolution(pad(module.in_proj_qkv(inputs), (0, 0, 0, 1)), plan.windows, module.conv1d.weight)
    decays, betas = compute_gates(module, module.in_proj_a(inputs), module.in_proj_b(inputs))
    attended = _run_segments(module, plan, mixed, decays[plan.order], betas[plan.order])
    return project_output(module, inputs, attended)


def project_output(module: Any, inputs: Tensor, attended: Tensor) -> Tensor:
    """Return the layer's output [1, tokens, hidden_size], from its inputs and the delta rule's outputs."""
    heads = (-1, module.head_v_dim)
    gated = module.norm(attended.unflatten(1, heads), module.in_proj_z(inputs).unflatten(1, heads))
    outputs: Tensor = module.out_proj(gated.flatten(1)[None])
    return outputs


def compute_gates(module: Any, decay_logits: Tensor, beta_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the state's decay, and the strength of its update. Both are [tokens, heads]."""
    return -module.A_log.float().exp() * softplus(decay_logits.float() + module.dt_bias), beta_logits.sigmoid()


def apply_convolution(table: Tensor, windows: Tensor, weight: Tensor) -> Tensor:
    """silu of a depthwise convolution. `windows` [kernel_size, tokens] indexes `table` [rows, channels]."""
    taps = weight[:, 0].T.float().contiguous()
    total = table.index_select(0, windows[0]) * taps[0]
    for tap in range(1, len(taps)):
        total = total.addcmul(table.index_select(0, windows[tap]), taps[tap])
    return silu(total.to(table.dtype))


def apply_delta_rule(
    module: Any, mixed: Tensor, decays: Tensor, betas: Tensor, states: Tensor, segments: SegmentBatch
) -> tuple[Tensor, Tensor]:
    """Return the outputs [tokens, value_dim] and the final states. `states` has each segment's initial state."""

    def run_kernel(kernel: Any, states: Tensor, mixed: Tensor, decays: Tensor, betas: Tensor, **options: Any) -> Any:
        query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
        query, key = (part.unflatten(-1, (-1, module.head_k_dim)) for part in (query, key))
        options |= {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        outputs, final_states = kernel(
            query, key, value.unflatten(-1, (-1, module.head_v_dim)), decays, betas, **options
        )
        return outputs.reshape(-1, module.value_dim), final_states

    if kernel := find_varlen_kernel(mixed.device, mixed.dtype, torch.is_grad_enabled()):
        offsets = {"cu_seqlens": segments.offsets, "cu_seqlens_cpu": segments.host_offsets}
        result: tuple[Tensor, Tensor] = run_kernel(kernel, states, mixed[None], decays[None], betas[None], **offsets)
        return result

    from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

    groups, token_order, segment_order = segments.padding
    padded = [pad(values, (0, 0, 0, 1)) for values in (mixed, decays, betas)]  # a zero row leaves the state unchanged
    results = []
    for indices, tokens in groups:
        width = tokens.shape[1]
        kernel = unwrap(
            reference.torch_recurrent_gated_delta_rule if width == 1 else reference.torch_chunk_gated_delta_rule
        )
        values = (table.index_select(0, tokens.flatten()).unflatten(0, tokens.shape) for table in padded)
        results.append(run_kernel(kernel, states[indices], *values, chunk_size=min(CHUNK_TOKENS, width)))
    outputs, final_states = map(torch.cat, zip(*results, strict=True))
    return outputs.index_select(0, token_order), final_states.index_select(0, segment_order)


@cache
def find_varlen_kernel(device: torch.device, dtype: torch.dtype, needs_gradient: bool) -> Callable[..., Any] | None:
    """flash-linear-attention's delta rule, where it can run."""
    if dtype != torch.bfloat16 or not can_use_triton(device):
        return None
    if not find_spec("fla"):
        logger.warning("Gated DeltaNet trains faster with flash-linear-attention: pip install '.[cuda]'")
        return None
    import triton

    is_affected = torch.cuda.get_device_capability(device)[0] == 9 and Version(triton.__version__) < Version("3.7.1")
    if needs_gradient and is_affected and not find_spec("tilelang"):
        logger.warning("Gated DeltaNet trains slowly: on Hopper, flash-linear-attention needs Triton 3.7.1 or tilelang")
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    kernel: Callable[..., Any] = chunk_gated_delta_rule
    return kernel


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_segments(module: Any, plan: SegmentPlan, *inputs: Tensor) -> Tensor:
    """Not traced, since the number of calls depends on the tree."""
    states = inputs[0].new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim, dtype=torch.float32)
    parts = (values.split_with_sizes([batch.token_count for batch in plan.batches]) for values in inputs)
    outputs = []
    for batch, mixed, decays, betas in zip(plan.batches, *parts, strict=True):
        output, states = apply_delta_rule(module, mixed, decays, betas, states.index_select(0, batch.sources), batch)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, plan.inverse_order)
