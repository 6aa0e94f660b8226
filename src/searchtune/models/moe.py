"""Routing replay: the trainer uses the experts that the sampler selected for each token."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

MOE_MODEL_TYPES = ("qwen3_moe", "qwen3_5_moe_text")
RouterOutput = tuple[Tensor, Tensor, Tensor]
"""Router logits [tokens, experts], and the selected experts' weights and indices, both [tokens, top_k]."""


@contextmanager
def hook_routers(model: Any, hook: Callable[[int, Any, Any, RouterOutput], RouterOutput | None]) -> Iterator[None]:
    """Register `hook` as a forward hook on every router, with the layer index as an extra first argument."""
    with ExitStack() as hooks:
        for layer_index, layer in enumerate(model.base_model.layers):
            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(hook, layer_index)))
        yield


def replay_routes(routes: Tensor, layer_index: int, router: Any, _: Any, router_output: RouterOutput) -> RouterOutput:
    """`routes` is [tokens, layers, top_k]. Weights use the current logits, so the router still gets a gradient."""
    logits, expert_ids = router_output[0], routes[:, layer_index].long()
    if getattr(router, "norm_topk_prob", True):
        weights = logits.gather(1, expert_ids).float().softmax(dim=-1)
    else:
        weights = logits.float().softmax(dim=-1).gather(1, expert_ids)
    return logits, weights.to(logits.dtype), expert_ids
