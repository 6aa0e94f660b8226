"""Fused RMSNorm, rotary embedding and gated activation. Arithmetic is in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ACTIVATION_BLOCK = 1024


@triton.jit
def _rms_norm_kernel(
    inputs, update, gate, weight, outputs, input_stride, other_stride, epsilon,
    OFFSET: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, group, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    mask, columns = dims < SIZE, group * SIZE + dims
    values = tl.load(inputs + token * input_stride + columns, mask=mask, other=0.0)
    if update is not None:
        values += tl.load(update + token * other_stride + columns, mask=mask, other=0.0)
        tl.store(inputs + token * input_stride + columns, values, mask=mask)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    values *= tl.load(weight + dims, mask=mask, other=0.0).to(tl.float32) + OFFSET
    if gate is not None:
        gates = tl.load(gate + token * other_stride + columns, mask=mask, other=0.0).to(tl.float32)
        values *= gates * tl.sigmoid(gates)
    tl.store(outputs + token * tl.num_programs(1) * SIZE + columns, values, mask=mask)


def apply_rms_norm(
    inputs: Tensor,
    weight: Tensor,
    epsilon: float,
    offset: float,
    update: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Normalize each group of `len(weight)` columns of `inputs` [tokens, width], and scale by `weight + offset`.

    `update` is first added to `inputs` in place; or the result is multiplied by silu(`gate`).
    """
    outputs, size, other = inputs.new_empty(inputs.shape), len(weight), gate if update is None else update
    block = triton.next_power_of_2(size)
    _rms_norm_kernel[len(inputs), inputs.shape[1] // size](
        inputs, update, gate, weight, outputs, inputs.stride(0), 0 if other is None else other.stride(0), epsilon,
        offset, size, block, num_warps=max(1, min(8, block // 256)),
    )  # fmt: skip
    return outputs


@triton.jit
def _silu_and_mul_kernel(inputs, outputs, input_stride, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers, mask = inputs + token * input_stride + columns, columns < SIZE
    gate = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(pointers + SIZE, mask=mask, other=0.0).to(tl.float32)
    tl.store(outputs + token * SIZE + columns, gate * tl.sigmoid(gate) * up, mask=mask)


def apply_silu_and_mul(inputs: Tensor) -> Tensor:
    """silu(gate) * up, where `inputs` [tokens, 2 * size] is the concatenation of the two."""
    size = inputs.shape[1] // 2
    outputs = inputs.new_empty(len(inputs), size)
    grid = len(inputs), triton.cdiv(size, ACTIVATION_BLOCK)
    _silu_and_mul_kernel[grid](inputs, outputs, inputs.stride(0), size, ACTIVATION_BLOCK)
    return outputs


@triton.jit
def _rotate_heads(
    inputs, head_stride, weight, cos, sin, outputs, epsilon,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    mask, is_rotated = (heads < HEADS) & (dims < HEAD_DIM), dims < ROTARY_DIM
    paired_dims = (dims + ROTARY_DIM // 2) % ROTARY_DIM
    values = tl.load(inputs + heads * head_stride + dims, mask=mask, other=0.0).to(tl.float32)
    paired = tl.load(inputs + heads * head_stride + paired_dims, mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)[:, None]
        values *= scale * (tl.load(weight + dims, mask=dims < HEAD_DIM, other=0.0).to(tl.float32) + OFFSET)
        paired *= scale * (tl.load(weight + paired_dims).to(tl.float32) + OFFSET)
    values *= tl.load(cos + dims, mask=is_rotated, other=1.0).to(tl.float32)
    paired *= tl.load(sin + dims, mask=is_rotated, other=0.0).to(tl.float32)
    tl.store(outputs + heads * HEAD_DIM + dims, values + tl.where(dims < ROTARY_DIM // 2, -paired, paired), mask=mask)


@triton.jit
def _rotate_and_cache_kernel(
    queries, keys, values, query_weight, key_weight, cos, sin, slots, address, outputs,
    query_stride, query_head_stride, key_stride, value_stride, epsilon,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * ROTARY_DIM, sin + token * ROTARY_DIM
    if tl.program_id(1) == 0:
        _rotate_heads(
            queries + token * query_stride, query_head_stride, query_weight, cos, sin,
            outputs + token * HEADS * HEAD_DIM, epsilon, OFFSET, HEADS, HEAD_DIM, ROTARY_DIM, BLOCK_HEADS, BLOCK_DIM,
        )  # fmt: skip
    else:
        pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(keys.dtype.element_ty)), 16)
        page = pool + tl.load(slots + token).to(tl.int64) * (2 * KV_HEADS * HEAD_DIM)
        _rotate_heads(
            keys + token * key_stride, HEAD_DIM, key_weight, cos, sin, page, epsilon,
            OFFSET, KV_HEADS, HEAD_DIM, ROTARY_DIM, BLOCK_KV_HEADS, BLOCK_DIM,
        )  # fmt: skip
        columns = tl.arange(0, BLOCK_KV_HEADS * BLOCK_DIM)
        mask = columns < KV_HEADS * HEAD_DIM
        value = tl.load(values + token * value_stride + columns, mask=mask)
        tl.store(page + KV_HEADS * HEAD_DIM + columns, value, mask=mask)


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    address: Tensor,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    epsilon: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """Normalize and rotate `queries` and `keys`, write `keys` and `values` to `slots`, and return the queries.

    The three are [tokens, heads, head_dim]; `cos` and `sin` are [tokens, rotary_dim].
    """
    (token_count, head_count, head_dim), kv_head_count = queries.shape, keys.shape[1]
    outputs = torch.empty_like(queries, memory_format=torch.contiguous_format)
    _rotate_and_cache_kernel[token_count, 2](
        queries, keys, values, query_weight, key_weight, cos, sin, slots, address, outputs,
        queries.stride(0), queries.stride(1), keys.stride(0), values.stride(0), epsilon,
        offset, head_count, kv_head_count, head_dim, cos.shape[1],
        *map(triton.next_power_of_2, (head_count, kv_head_count, head_dim)),
    )  # fmt: skip
    return outputs


@triton.jit
def _write_pages_kernel(pages, slots, address, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(pages.dtype.element_ty)), 16)
    values = tl.load(pages + token * SIZE + columns, mask=columns < SIZE)
    tl.store(pool + tl.load(slots + token).to(tl.int64) * SIZE + columns, values, mask=columns < SIZE)


def write_pages(pages: Tensor, slots: Tensor, address: Tensor) -> None:
    """Copy `pages` [tokens, 2 * kv_heads * head_dim] to `slots` of the pool at `address`."""
    grid = len(pages), triton.cdiv(pages.shape[1], ACTIVATION_BLOCK)
    _write_pages_kernel[grid](pages.contiguous(), slots, address, pages.shape[1], ACTIVATION_BLOCK)
