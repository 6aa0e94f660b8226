"""Sampling by inverting the cumulative distribution: first choose a block of the vocabulary, then a token in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

VOCABULARY_BLOCK = 2048


@triton.jit
def _load_block(logits, block, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + token_ids, mask=token_ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    return values / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _choose_index(weights, values, target, is_greedy, BLOCK: tl.constexpr):
    """The first index whose cumulative weight exceeds `target`. Rounding never selects an index of weight 0."""
    indices = tl.arange(0, BLOCK)
    is_selected = tl.where(is_greedy, values == tl.max(values, 0), (tl.cumsum(weights, 0) > target) & (weights > 0))
    return tl.minimum(tl.min(tl.where(is_selected, indices, BLOCK), 0), tl.max(tl.where(weights > 0, indices, 0), 0))


@triton.jit
def _reduce_blocks_kernel(
    logits, logit_indices, temperatures, maxima, sums, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    sample, block = tl.program_id(0), tl.program_id(1)
    row = logits + tl.load(logit_indices + sample).to(tl.int64) * stride
    values = _load_block(row, block, tl.load(temperatures + sample), VOCABULARY, BLOCK)
    maximum = tl.maximum(tl.max(values, 0), -1e30)
    tl.store(maxima + sample * BLOCKS + block, maximum)
    tl.store(sums + sample * BLOCKS + block, tl.sum(tl.exp(values - maximum), 0))


@triton.jit
def _sample_kernel(
    logits, logit_indices, temperatures, uniforms, maxima, sums, outputs, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    sample, blocks = tl.program_id(0), tl.arange(0, BLOCKS)
    temperature, mask = tl.load(temperatures + sample), blocks * BLOCK < VOCABULARY
    block_maxima = tl.load(maxima + sample * BLOCKS + blocks, mask=mask, other=float("-inf"))
    maximum = tl.max(block_maxima, 0)
    weights = tl.load(sums + sample * BLOCKS + blocks, mask=mask, other=0.0) * tl.exp(block_maxima - maximum)
    total = tl.sum(weights, 0)
    target = tl.load(uniforms + sample) * total
    block = _choose_index(weights, block_maxima, target, temperature == 0, BLOCKS)
    target -= tl.sum(tl.where(blocks < block, weights, 0.0), 0)
    row = logits + tl.load(logit_indices + sample).to(tl.int64) * stride
    values = _load_block(row, block, temperature, VOCABULARY, BLOCK) - maximum
    index = _choose_index(tl.exp(values), values, target, temperature == 0, BLOCK)
    tl.store(outputs + sample * 2, (block * BLOCK + index).to(tl.float32))
    tl.store(outputs + sample * 2 + 1, tl.sum(tl.where(tl.arange(0, BLOCK) == index, values, 0.0), 0) - tl.log(total))


def sample_tokens(logits: Tensor, logit_indices: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
    """Return [samples, 2] in fp32: a token id and its log-probability for each of `logit_indices`."""
    sample_count, block_count = len(logit_indices), triton.cdiv(logits.shape[1], VOCABULARY_BLOCK)
    sizes = logits.stride(0), logits.shape[1], VOCABULARY_BLOCK, triton.next_power_of_2(block_count)
    maxima, sums = (logits.new_empty(sample_count, sizes[-1], dtype=torch.float32) for _ in range(2))
    outputs = maxima.new_empty(sample_count, 2)
    _reduce_blocks_kernel[sample_count, block_count](logits, logit_indices, temperatures, maxima, sums, *sizes)
    _sample_kernel[(sample_count,)](logits, logit_indices, temperatures, uniforms, maxima, sums, outputs, *sizes)
    return outputs
