"""Qwen4's modules that read earlier tokens outside attention, computed through a backend's `gather_history`.

The indexer selects the keys of sparse attention. The mixtures of experts also embed n-grams and convolve the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from searchtune.models.attention import LayerBackend, ScoreOptions, SparseIndex


def replace_qwen4_forwards(text_model: Any) -> None:
    def bind_module(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
        return partial(torch.compiler.disable(function), module)

    for layer in text_model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.forward = bind_module(_run_attention, layer.self_attn)
        if ple := getattr(layer, "ple", None):
            ple.ple_embedding.forward, ple._short_conv = (
                bind_module(_embed_ngrams, ple.ple_embedding),
                bind_module(_run_convolution, ple),
            )


def _run_attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, backend: LayerBackend, **_: Any
) -> tuple[Tensor, None]:
    """transformers' own forward pass would build a dense mask from the indexer's selection."""
    cos, sin = (part[0] for part in position_embeddings)
    inputs, heads = hidden_states[0], (-1, module.head_dim)
    queries, gates = module.q_proj(inputs).unflatten(1, (-1, 2 * module.head_dim)).chunk(2, dim=2)
    keys, values = module.k_proj(inputs).unflatten(1, heads), module.v_proj(inputs).unflatten(1, heads)
    queries, keys = _rotate_heads(module.q_norm(queries), cos, sin), _rotate_heads(module.k_norm(keys), cos, sin)
    options = ScoreOptions(module.scaling, index=_build_sparse_index(module.indexer, inputs, cos, sin, backend))
    query, key, value = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    outputs = backend.attend(module.layer_idx, query, key, value, options)
    return module.o_proj((outputs * gates.sigmoid()).flatten(2)), None


def _rotate_heads(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from transformers.models.qwen4.modeling_qwen4 import apply_rotary_pos_emb

    rotated: Tensor = apply_rotary_pos_emb(heads, cos=cos, sin=sin)
    return rotated


@torch.no_grad()  # a top-k selection has no gradient
def _build_sparse_index(module: Any, inputs: Tensor, cos: Tensor, sin: Tensor, backend: LayerBackend) -> SparseIndex:
    heads = module.index_qk_proj(inputs).unflatten(1, (-1, module.index_head_dim))
    queries = _rotate_heads(module.q_layernorm(heads[:, :-1]), cos, sin)
    # A block's key is the mean of its tokens' keys, rotated to the position of the first.
    lags = range(module.compress_ratio - 1, -1, -1)
    history = backend.gather_history(module, torch.cat((heads[:, -1], cos, sin), dim=1), lags)
    keys, cos, sin = history.split([module.index_head_dim, cos.shape[1], cos.shape[1]], dim=2)
    block_keys = module.k_layernorm(keys.float().mean(dim=0).to(keys.dtype))
    block_keys = _rotate_heads(block_keys[:, None], cos[0], sin[0])[:, 0]
    return SparseIndex(queries, block_keys, module.compress_ratio, module.token_budget // module.compress_ratio)


def _embed_ngrams(module: Any, input_ids: Tensor, cache: None, *, backend: LayerBackend, **_: Any) -> Tensor:
    """Each token's n-gram is one row of a batch. Ids are offset by 1, since the history is padded with 0."""
    ngrams = backend.gather_history(module, input_ids.T.long() + 1, range(module.context_len, -1, -1))[..., 0].T - 1
    embeddings: Tensor = type(module).forward(module, ngrams.masked_fill(ngrams < 0, module.eos_token_id), None)
    return embeddings[None, :, -1]


def _run_convolution(module: Any, hidden_states: Tensor, cache: None, *, backend: LayerBackend, **_: Any) -> Tensor:
    lags = range(module.short_conv_state_len, -1, -module.conv1d.dilation[0])
    history = backend.gather_history(module, hidden_states[0], lags)
    return silu((history * module.conv1d.weight.permute(2, 1, 0)).sum(dim=0))[None]
