"""A transformers model's decoder, run on the model's parameters with fused projections and a backend's kernels.

A layer's structure is read from its submodules. Tests compare each of `FUSED_MODEL_TYPES` with transformers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from searchtune.inference.backend import Backend, RMSNorm
from searchtune.inference.experts import RoutedExperts
from searchtune.inference.linear import FusedLinear
from searchtune.models.experts import ExpertStack
from searchtune.models.families import get_text_model
from searchtune.models.gated_delta_net import compute_gates

Fuse = Callable[..., FusedLinear]
Rotation = tuple[Tensor, Tensor]


class Attention:
    def __init__(self, module: Any, fuse: Fuse) -> None:
        self._module = module
        self._input, self._output = fuse(module.q_proj, module.k_proj, module.v_proj), fuse(module.o_proj)
        norms = (
            (RMSNorm.from_module(module.q_norm), RMSNorm.from_module(module.k_norm))
            if hasattr(module, "q_norm")
            else None
        )
        # OLMo 2 normalizes all heads together.
        is_per_head = norms is not None and len(norms[0].weight) == module.head_dim
        self._head_norms = norms if is_per_head else None
        self._joint_norms = None if is_per_head else norms

    def __call__(self, inputs: Tensor, rotation: Rotation, backend: Backend, output_count: int) -> Tensor:
        module, head_dim = self._module, self._module.head_dim
        queries, keys, values = self._input(inputs).split_with_sizes(self._input.sizes, dim=1)
        if norms := self._joint_norms:
            queries, keys = backend.normalize(queries, norms[0]), backend.normalize(keys, norms[1])
        queries, gates = queries.unflatten(1, (module.config.num_attention_heads, -1)), None
        if queries.shape[2] > head_dim:  # Qwen3.5 projects an output gate beside each query
            queries, gates = queries.chunk(2, dim=2)
        projections = queries, keys.unflatten(1, (-1, head_dim)), values.unflatten(1, (-1, head_dim))
        outputs = backend.attend(
            module.layer_idx, projections, rotation, self._head_norms, module.scaling, output_count < len(inputs)
        )[:output_count]
        return self._output((outputs if gates is None else outputs * gates[:output_count].sigmoid()).flatten(1))


class GatedDeltaNet:
    def __init__(self, module: Any, fuse: Fuse) -> None:
        self._module, self._norm, self._output = module, RMSNorm.from_module(module.norm), fuse(module.out_proj)
        self._input = fuse(module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)

    def __call__(self, inputs: Tensor, rotation: Rotation, backend: Backend, output_count: int) -> Tensor:
        mixed, gates, decay_logits, beta_logits = self._input(inputs).split_with_sizes(self._input.sizes, dim=1)
        outputs = backend.run_recurrence(self._module, mixed, *compute_gates(self._module, decay_logits, beta_logits))
        return self._output(backend.normalize(outputs[:output_count], self._norm, gate=gates[:output_count]))


class MLP:
    def __init__(self, module: Any, fuse: Fuse) -> None:
        self._input, self._output = fuse(module.gate_proj, module.up_proj), fuse(module.down_proj)

    def __call__(self, inputs: Tensor, backend: Backend) -> Tensor:
        return self._output(backend.apply_silu_and_mul(self._input(inputs)))


class MixtureOfExperts:
    def __init__(self, module: Any, fuse: Fuse) -> None:
        self._module, self.experts = module, RoutedExperts(ExpertStack(module.experts))
        self._shared_expert = MLP(module.shared_expert, fuse) if hasattr(module, "shared_expert") else None

    def __call__(self, inputs: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        """Return the output, and the selected experts [tokens, top_k]."""
        _, weights, expert_ids = self._module.gate(inputs)
        outputs = self.experts(backend, backend.apply_silu_and_mul, inputs, expert_ids, weights)
        if self._shared_expert:
            outputs.addcmul_(self._shared_expert(inputs, backend), self._module.shared_expert_gate(inputs).sigmoid())
        return outputs, expert_ids


class DecoderLayer:
    def __init__(self, module: Any, fuse: Fuse) -> None:
        is_recurrent = hasattr(module, "linear_attn")
        self.mixer = GatedDeltaNet(module.linear_attn, fuse) if is_recurrent else Attention(module.self_attn, fuse)
        self.mlp = MixtureOfExperts(module.mlp, fuse) if hasattr(module.mlp, "experts") else MLP(module.mlp, fuse)
        self.is_pre_norm = hasattr(module, "input_layernorm")
        """OLMo 2 normalizes each block's output instead of its input."""
        names = ("input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")
        self.norms = [RMSNorm.from_module(getattr(module, name)) for name in names if hasattr(module, name)]

    def prepare_input(self, index: int, residual: Tensor, update: Tensor | None, backend: Backend) -> Tensor:
        """Add the previous block's `update` to `residual` in place, and return the input of block `index`."""
        if self.is_pre_norm:
            return backend.normalize(residual, self.norms[index], update)
        return residual if update is None else residual.add_(update)

    def prepare_update(self, index: int, outputs: Tensor, backend: Backend) -> Tensor:
        return outputs if self.is_pre_norm else backend.normalize(outputs, self.norms[index])


class Decoder:
    def __init__(self, model: Any, vocabulary_size: int, record_routes: bool) -> None:
        self._body, self._vocabulary_size, self._record_routes = get_text_model(model), vocabulary_size, record_routes
        self._linears: list[FusedLinear] = []
        self._layers = [DecoderLayer(layer, self._fuse_linears) for layer in self._body.layers]
        self._norm, self._head = RMSNorm.from_module(self._body.norm), self._fuse_linears(model.get_output_embeddings())

    def wake_up(self) -> None:
        for linear in self._linears:
            linear.wake_up()
        for layer in self._layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.mlp.experts.wake_up()

    def sleep(self) -> None:
        for linear in self._linears:
            linear.sleep()

    def __call__(self, token_ids: Tensor, positions: Tensor, backend: Backend) -> tuple[Tensor, Tensor | None]:
        """Return logits [backend.logit_count, vocabulary] and, if recorded, experts [tokens, layers, experts]."""
        residual = self._body.embed_tokens(token_ids)
        update = None
        routes = {}
        cos, sin = self._body.rotary_emb(residual[None], positions[None])
        rotation = cos[0], sin[0]
        logit_count = max(1, backend.logit_count)
        for index, layer in enumerate(self._layers):
            # Only the last layer's cache needs the tokens without logits.
            count = logit_count if layer is self._layers[-1] and not self._record_routes else len(residual)
            outputs = layer.mixer(layer.prepare_input(0, residual, update, backend), rotation, backend, count)
            residual = residual[:count]
            inputs = layer.prepare_input(1, residual, layer.prepare_update(0, outputs, backend), backend)
            if isinstance(layer.mlp, MixtureOfExperts):
                outputs, routes[index] = layer.mlp(inputs, backend)
            else:
                outputs = layer.mlp(inputs, backend)
            update = layer.prepare_update(1, outputs, backend)
        assert update is not None
        states = backend.normalize(residual[:logit_count], self._norm, update[:logit_count])
        logits = self._head(states)[:, : self._vocabulary_size]
        if not (self._record_routes and routes):
            return logits, None
        dense = torch.zeros_like(next(iter(routes.values())))
        return logits, torch.stack([routes.get(index, dense) for index in range(len(self._layers))], dim=1).short()

    def _fuse_linears(self, *modules: Any) -> FusedLinear:
        self._linears.append(FusedLinear(*modules))
        return self._linears[-1]
