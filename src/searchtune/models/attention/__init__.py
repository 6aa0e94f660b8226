"""Prefix-sharing attention, registered with transformers.

A pass is one unpadded row of tokens, and the backend determines which keys each query attends to.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION_NAME = "searchtune"

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class AttentionLayout:
    """Layers with the same layout share their masks and kernels."""

    head_count: int
    kv_head_count: int
    head_dim: int
    window: int | None = None
    """A query attends to this many positions, its own included."""

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """The shape of one token's keys and values."""
        return 2, self.kv_head_count, self.head_dim


@dataclass(frozen=True)
class SparseIndex:
    """A query attends to the `block_count` complete blocks with the highest scores, and to its incomplete block."""

    queries: Tensor
    """[tokens, heads, dim]"""
    block_keys: Tensor
    """[tokens, dim]: the key of the block that ends with each token."""
    block_size: int
    block_count: int


@dataclass(frozen=True)
class ScoreOptions:
    scale: float
    softcap: float | None = None
    """Scaled scores become softcap * tanh(score / softcap)."""
    sinks: Tensor | None = None
    """[heads]: one more score in each softmax, whose value is zero."""
    index: SparseIndex | None = None


class LayerBackend(Protocol):
    """What transformers' layers need from other tokens, in a prefix tree or in the KV cache."""

    def attend(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: ScoreOptions) -> Tensor:
        """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""

    def gather_history(self, owner: object, values: Tensor, lags: range) -> Tensor:
        """From [tokens, width] to [lags, tokens, width]: the values at earlier positions, or 0 before position 0."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, backend: LayerBackend, **options: Any
) -> tuple[Tensor, None]:
    """Excluded from tracing, so that a layer's compiled graphs do not depend on the prefix tree's shape."""
    score_options = ScoreOptions(options["scaling"], options.get("softcap"), options.pop("s_aux", None))
    options["attention_mask"], options["position_ids"] = mask, None
    if unknown := [name for name, option in options.items() if isinstance(option, Tensor)]:
        raise NotImplementedError(f"{type(module).__name__} passes `{unknown[0]}`, which attention would ignore")
    return backend.attend(module.layer_idx, query, key, value, score_options), None


AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
