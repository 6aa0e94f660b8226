"""Routed experts with LoRA applied to each token. peft adds the adapter to the whole expert stack on every pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import _grouped_linear

PROJECTION_NAMES = ("gate_up_proj", "down_proj")
RANK_ALIGNMENT = 8  # `grouped_mm` requires strides that are multiples of 16 bytes


class ExpertStack:
    """transformers' experts module, and the peft wrapper of each of its adapted parameters."""

    def __init__(self, module: Any) -> None:
        self.outer_module = self.experts = module
        self.wrappers: dict[str, Any] = {}
        while hasattr(self.experts, "parameter_name"):
            self.wrappers[self.experts.parameter_name] = self.experts
            self.experts = self.experts.base_layer

    @property
    def is_supported(self) -> bool:
        is_gated = getattr(self.experts, "has_gate", False) and not self.experts.has_post_expert_norm
        return is_gated and set(self.wrappers) <= set(PROJECTION_NAMES)

    def get_weight(self, name: str) -> Tensor:
        """Return a view [experts, out_features, in_features]."""
        weight: Tensor = getattr(self.experts, name)
        return weight.mT if self.experts.is_transposed else weight

    def get_bias(self, name: str) -> Tensor | None:
        return getattr(self.experts, f"{name}_bias") if self.experts.has_bias else None

    def compute_adapter_factors(self, name: str) -> tuple[Tensor, ...]:
        """Return A [experts, rank, in_features] and scaled B [experts, out_features, rank]; empty without LoRA."""
        if (wrapper := self.wrappers.get(name)) is None or wrapper.disable_adapters:
            return ()
        left, right, scaling = wrapper.get_delta_factors(wrapper.active_adapters[0])
        lora_a, lora_b = (left.mT, right.mT) if self.experts.is_transposed else (right, left)
        return lora_a, lora_b * scaling


def list_expert_stacks(model: nn.Module) -> list[ExpertStack]:
    return [ExpertStack(module) for name, module in model.named_modules() if name.endswith(".experts")]


def replace_expert_forwards(model: nn.Module) -> None:
    """Also for experts with biases: transformers adds those in place, which selective checkpointing rejects."""
    for stack in list_expert_stacks(model):
        if stack.is_supported and (stack.wrappers or stack.experts.has_bias):
            stack.outer_module.forward = partial(_run_experts, stack)


def _run_experts(stack: ExpertStack, inputs: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """`inputs` is [tokens, hidden_size]; `expert_ids` and `weights` are [tokens, top_k]."""
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    all_ids = torch.arange(stack.experts.num_experts, device=inputs.device)
    offsets = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)

    def apply_projection(name: str, values: Tensor) -> Tensor:
        outputs: Tensor = _grouped_linear(values, stack.get_weight(name), offsets)
        if (bias := stack.get_bias(name)) is not None:
            outputs = outputs + bias[sorted_ids]
        if factors := stack.compute_adapter_factors(name):
            lora_a, lora_b = factors
            padding = -lora_a.shape[1] % RANK_ALIGNMENT
            reduced = _grouped_linear(values, pad(lora_a, (0, 0, 0, padding)).contiguous(), offsets)
            outputs = outputs + _grouped_linear(reduced, pad(lora_b, (0, padding)).contiguous(), offsets)
        return outputs

    activations = stack.experts._apply_gate(apply_projection("gate_up_proj", inputs[order // expert_ids.shape[1]]))
    outputs = apply_projection("down_proj", activations)
    outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*expert_ids.shape, -1)
    return (outputs * weights[..., None].to(outputs.dtype)).sum(dim=1).to(inputs.dtype)
