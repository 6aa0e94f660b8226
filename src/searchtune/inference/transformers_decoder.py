"""A decoder that runs transformers' own layers, so a model family needs no code here.

A backend computes what depends on other tokens, and the routed experts. Linear layers run as `FusedLinear`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from searchtune.inference.backend import Backend
from searchtune.inference.experts import RoutedExperts
from searchtune.inference.linear import FusedLinear, is_fusable
from searchtune.models.attention import ScoreOptions
from searchtune.models.causal_lm import CausalLM
from searchtune.models.experts import list_expert_stacks
from searchtune.models.families import get_text_model
from searchtune.models.gated_delta_net import compute_gates, project_output


class TransformersDecoder:
    def __init__(self, causal_lm: CausalLM) -> None:
        self._causal_lm = causal_lm
        layers = get_text_model(causal_lm.model).layers
        self._linears = {module: FusedLinear(module) for module in _list_linears(layers)}
        self._head = FusedLinear(causal_lm.model.get_output_embeddings())
        self._experts = [RoutedExperts(stack) for stack in list_expert_stacks(layers) if stack.is_supported]
        self._recurrences = [layers[index].linear_attn for index in causal_lm.recurrent_layers]

    def wake_up(self) -> None:
        for linear in (*self._linears.values(), self._head):
            linear.wake_up()
        for experts in self._experts:
            experts.wake_up()

    def sleep(self) -> None:
        for linear in (*self._linears.values(), self._head):
            linear.sleep()

    def __call__(self, token_ids: Tensor, positions: Tensor, backend: Backend) -> tuple[Tensor, None]:
        """Return logits [backend.logit_count, vocabulary]. Routes are not recorded."""
        causal_lm = self._causal_lm
        forwards: dict[nn.Module, Callable[..., Tensor]] = {
            module: partial(_run_linear, linear) for module, linear in self._linears.items()
        }
        for experts in self._experts:
            forwards[experts.stack.outer_module] = partial(experts, backend, experts.stack.experts._apply_gate)
        for module in self._recurrences:
            forwards[module] = partial(_run_recurrence, module, backend)
        with _replace_forwards(forwards):
            states = causal_lm.body(
                input_ids=token_ids.long()[None],
                position_ids=positions.long().clamp(min=0)[None],  # padding has position -1
                use_cache=False,
                backend=_LayerBackend(backend),
            )
        logits = self._head(states[0, : max(1, backend.logit_count)].contiguous())[:, : causal_lm.vocabulary_size]
        return causal_lm.model_config.transform_logits(logits), None


class _LayerBackend:
    """Adapts a backend to the tensor layout of transformers."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.gather_history = backend, backend.gather_history

    def attend(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: ScoreOptions) -> Tensor:
        queries, keys, values = (heads[0].transpose(0, 1) for heads in (query, key, value))
        return self._backend.cache_and_attend(layer_index, queries, keys, values, options)[None]


def _list_linears(module: nn.Module) -> Iterator[nn.Module]:
    """The linear layers inside an adapter belong to it, and are not listed."""
    if is_fusable(module):
        yield module
    elif not hasattr(module, "base_layer"):
        for child in module.children():
            yield from _list_linears(child)


def _run_linear(linear: FusedLinear, inputs: Tensor) -> Tensor:
    return linear(inputs.flatten(0, -2).contiguous()).contiguous().view(*inputs.shape[:-1], -1)


def _run_recurrence(module: Any, backend: Backend, hidden_states: Tensor, /, **_: Any) -> Tensor:
    inputs = hidden_states[0]
    gates = compute_gates(module, module.in_proj_a(inputs), module.in_proj_b(inputs))
    return project_output(module, inputs, backend.run_recurrence(module, module.in_proj_qkv(inputs), *gates))


@contextmanager
def _replace_forwards(forwards: dict[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """The trainer runs the same modules, so they are restored after each pass."""
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            if original:
                vars(module)["forward"] = original
            else:
                del vars(module)["forward"]
