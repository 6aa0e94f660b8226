"""Attention over a prefix tree as one block-sparse FlexAttention kernel, which copies no keys."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from searchtune.models.attention import ScoreOptions
from searchtune.models.compile import can_use_triton, has_compilation_failed
from searchtune.models.device import DeviceContext
from searchtune.models.prefix_tree import PrefixTree

BLOCK_SIZE = 128
SUPPORTED_HEAD_DIMS = (64, 128, 256)  # torch has tuned kernels for these


def can_use_flex(device_context: DeviceContext, head_dim: int) -> bool:
    """FlexAttention has a backward pass only on GPUs."""
    is_enabled = device_context.settings.flex_attention and device_context.dtype == torch.bfloat16
    return (
        is_enabled
        and head_dim in SUPPORTED_HEAD_DIMS
        and can_use_triton(device_context.device)
        and not has_compilation_failed()
    )


class FlexAttentionBackend:
    def __init__(self, tree: PrefixTree, device: torch.device, window: int | None = None) -> None:
        # Pad to at least two full blocks, so that one kernel serves every tree. Padding attends only to itself.
        padded_length = BLOCK_SIZE * max(2, -(-len(tree.ids) // BLOCK_SIZE))
        ends = torch.from_numpy(np.concatenate((tree.ends, np.arange(len(tree.ids), padded_length) + 1))).to(device)
        starts = torch.arange(0, padded_length, BLOCK_SIZE, device=device)
        min_ends, max_ends = ends.view(-1, BLOCK_SIZE).aminmax(dim=1)
        is_nonempty = (starts <= starts[:, None]) & (starts[:, None] < max_ends)
        is_full = (starts < starts[:, None]) & (starts[:, None] + BLOCK_SIZE <= min_ends)

        def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        is_visible = is_ancestor
        if window:
            positions = torch.from_numpy(np.pad(tree.positions, (0, padded_length - len(tree.ids)), "edge")).to(device)
            min_positions, max_positions = positions.view(-1, BLOCK_SIZE).aminmax(dim=1)
            is_nonempty &= min_positions[:, None] - max_positions < window
            is_full &= max_positions[:, None] - min_positions < window
            window_ends = positions + window

            def is_ancestor_in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return is_ancestor(batch, head, query, key) & (positions[query] < window_ends[key])

            is_visible = is_ancestor_in_window
        self.mask = BlockMask.from_kv_blocks(
            *_to_sparse_blocks(is_nonempty & ~is_full), *_to_sparse_blocks(is_full), BLOCK_SIZE, is_visible
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: ScoreOptions) -> Tensor:
        token_count = query.shape[2]
        padded = (
            pad(tensor, (0, 0, 0, self.mask.shape[-1] - token_count)).contiguous() for tensor in (query, key, value)
        )
        score_mod = _build_softcap(options.softcap) if options.softcap else None
        kernel = partial(_compile_kernel(), *padded, score_mod, self.mask, scale=options.scale, enable_gqa=True)
        outputs: Tensor
        if options.sinks is None:
            outputs = kernel()
        else:
            outputs, auxiliary = kernel(return_aux=AuxRequest(lse=True))
            outputs = outputs * (auxiliary.lse - options.sinks[:, None]).sigmoid()[..., None].to(outputs.dtype)
        return torch.transpose(outputs[:, :, :token_count], 1, 2)


@cache
def _build_softcap(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: (score / cap).tanh() * cap


def _to_sparse_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of true entries in each row of `blocks`, and their column indices."""
    flags = blocks[None, None].int()
    return flags.sum(dim=-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compile_kernel() -> Callable[..., Any]:
    # The eager fallback would materialize the scores of the entire tree, so `fullgraph` makes it an error.
    return torch.compile(flex_attention, fullgraph=True)
