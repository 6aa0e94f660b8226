"""Selective activation checkpointing: each layer saves as many activations as the memory budget allows.

A layer's input is always saved. Spare memory goes first to matmul outputs, which are most of the FLOPs and a small part
of the activations, and then to entire layers. In a compiled layer the compiler makes that selection. transformers'
`gradient_checkpointing_enable` is not used, because it requires training mode and therefore dropout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

LAYER_TO_MATMUL_BYTES_RATIO = 4  # estimates a layer's activation bytes until one layer has been measured
_MATMUL_OPERATORS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten._grouped_mm.default]


class CheckpointPolicy:
    def __init__(self, layers: list[Any], matmul_bytes: int, is_selective: bool) -> None:
        self.layers = layers
        self._is_selective = is_selective
        self.compiled_forward: Callable[..., Any] | None = None
        self._matmul_bytes = matmul_bytes
        """Bytes of one layer's matmul outputs, per token."""
        self._token_count = self._remaining_bytes = self._remaining_layers = self._layer_bytes = 0

    def estimate_token_bytes(self) -> int:
        return max(1, LAYER_TO_MATMUL_BYTES_RATIO * self._matmul_bytes * len(self.layers))

    def start_pass(self, token_count: int, budget_bytes: int) -> None:
        self._token_count, self._remaining_bytes = token_count, budget_bytes
        self._remaining_layers, self._layer_bytes = len(self.layers), 0

    def run_layer(self, layer: nn.Module, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return type(layer).forward(layer, hidden_states, *arguments, **options)
        # With frozen embeddings, the first layer would otherwise compile to a separate graph.
        arguments = (layer, hidden_states.requires_grad_(), *arguments)
        forward = self.compiled_forward or type(layer).forward
        self._remaining_layers -= 1
        matmul_bytes = self._token_count * self._matmul_bytes
        is_selective = self._is_selective and not self.compiled_forward
        reserved_bytes = self._remaining_layers * matmul_bytes if is_selective else 0
        if (self._layer_bytes or LAYER_TO_MATMUL_BYTES_RATIO * matmul_bytes) <= self._remaining_bytes - reserved_bytes:
            with self._measure_saved_tensors(layer):
                return forward(*arguments, **options)
        if is_selective and matmul_bytes <= self._remaining_bytes:
            self._remaining_bytes -= matmul_bytes
            options["context_fn"] = partial(create_selective_checkpoint_contexts, _MATMUL_OPERATORS)
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

    @contextmanager
    def _measure_saved_tensors(self, layer: nn.Module) -> Iterator[None]:
        sizes: dict[int, int] = {}

        def record_size(saved: Tensor) -> Tensor:
            storage = saved.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return saved.detach()

        with saved_tensors_hooks(record_size, lambda saved: saved):
            yield
        weight_addresses = {weight.untyped_storage().data_ptr() for weight in layer.parameters()}
        saved_bytes = sum(size for address, size in sizes.items() if address not in weight_addresses)
        self._layer_bytes = max(self._layer_bytes, saved_bytes)
        self._remaining_bytes -= saved_bytes


def apply_activation_checkpointing(model: nn.Module, dtype: torch.dtype, is_selective: bool) -> CheckpointPolicy:
    """Route every decoder layer through one policy. `is_selective` requires that no matmul output is mutated."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    policy = CheckpointPolicy(layers, max(map(_count_matmul_outputs, layers), default=0) * dtype.itemsize, is_selective)
    for layer in layers:
        layer.forward = partial(policy.run_layer, layer)
    return policy


def _count_matmul_outputs(layer: nn.Module) -> int:
    modules: list[Any] = list(layer.modules())
    count = sum(module.out_features for module in modules if isinstance(module, nn.Linear))
    experts_per_token = max(getattr(module, "top_k", 0) for module in modules)
    expert_weights = (weight for name, weight in layer.named_parameters() if "experts" in name and weight.ndim == 3)
    return count + experts_per_token * sum(weight.shape[1] for weight in expert_weights)
