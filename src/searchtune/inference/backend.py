"""The operations that differ between devices. A backend is created for one pass, with its tokens' cache slots."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from searchtune.models.attention import ScoreOptions


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    epsilon: float
    offset: float
    """Added to the weight."""

    @classmethod
    def from_module(cls, module: Any) -> "RMSNorm":
        if hasattr(module, "variance_epsilon"):
            return cls(module.weight, module.variance_epsilon, 0.0)
        return cls(module.weight, module.eps, 1.0)  # Qwen3.5's weights are centered on zero


class Backend(Protocol):
    logit_count: int

    def normalize(
        self, inputs: Tensor, norm: RMSNorm, update: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """RMSNorm of each group of `len(norm.weight)` columns. `update` is first added to `inputs` in place; or the
        result is multiplied by silu(`gate`)."""

    def apply_silu_and_mul(self, inputs: Tensor) -> Tensor: ...

    def multiply_grouped(self, inputs: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
        """See `kernels.grouped_matmul`."""

    def attend(
        self,
        layer_index: int,
        projections: tuple[Tensor, Tensor, Tensor],
        rotation: tuple[Tensor, Tensor],
        norms: tuple[RMSNorm, RMSNorm] | None,
        scale: float,
        logits_only: bool,
    ) -> Tensor:
        """Normalize and rotate queries and keys [tokens, heads, head_dim], cache keys and values, and attend.

        With `logits_only`, the outputs of the tokens that need no logits are left undefined or out.
        """

    def cache_and_attend(
        self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        """Like `attend`, for queries and keys that are already normalized and rotated."""

    def gather_history(self, owner: object, values: Tensor, lags: range) -> Tensor:
        """Cache `values` under `owner`. See `models.attention.LayerBackend`."""

    def run_recurrence(self, module: Any, inputs: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
        """Gated DeltaNet's convolution and delta rule, from `inputs` [tokens, channels]."""
