"""Routed experts for decoding: a backend's grouped matrix products, which read nothing back from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from searchtune.inference.backend import Backend
from searchtune.models.experts import PROJECTION_NAMES, ExpertStack


class RoutedExperts:
    def __init__(self, stack: ExpertStack) -> None:
        self.stack = stack
        self._adapters: dict[str, list[Tensor]] = {}
        """By parameter name, copies of `ExpertStack.compute_adapter_factors`."""

    def wake_up(self) -> None:
        """Load the adapters' current weights, at the addresses that CUDA graphs have captured."""
        for name in PROJECTION_NAMES:
            factors = self.stack.compute_adapter_factors(name)
            buffers = self._adapters.setdefault(name, [factor.new_empty(factor.shape) for factor in factors])
            for buffer, factor in zip(buffers, factors, strict=True):
                buffer.copy_(factor)

    def __call__(
        self,
        backend: Backend,
        activation: Callable[[Tensor], Tensor],
        inputs: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
    ) -> Tensor:
        """`inputs` is [tokens, hidden_size]; `expert_ids` and `weights` are [tokens, top_k]."""
        stack = self.stack
        sorted_experts, order = expert_ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_experts, torch.arange(stack.experts.num_experts + 1, device=inputs.device))

        def apply_projection(name: str, values: Tensor) -> Tensor:
            values = values.contiguous()
            outputs = backend.multiply_grouped(values, stack.get_weight(name), order, offsets)
            if (bias := stack.get_bias(name)) is not None:
                outputs += bias.index_select(0, expert_ids.flatten())
            if factors := self._adapters[name]:
                for factor in factors:
                    values = backend.multiply_grouped(values, factor, order, offsets)
                outputs += values
            return outputs

        outputs = apply_projection("down_proj", activation(apply_projection("gate_up_proj", inputs)))
        return torch.bmm(weights[:, None].to(outputs.dtype), outputs.unflatten(0, expert_ids.shape))[:, 0]
