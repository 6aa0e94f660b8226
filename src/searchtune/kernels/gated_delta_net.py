"""Gated DeltaNet's convolution and recurrence, over spans of tokens that start from cached states.

`steps` is [4, steps]. Its rows are each step's token index, its offset in its span, the state row from which the span
starts, and the state row in which to store the state after it (0 for none). No row is both read and written.
"""

import triton
import triton.language as tl
from torch import Tensor

CHANNEL_BLOCK = 1024
VALUE_BLOCK = 16
RECURRENCE_WARPS = 1


@triton.jit(do_not_specialize=["step_count"])
def _convolve_kernel(
    inputs, weight, steps, address, outputs, input_stride, step_count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    step, channels = steps + tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, mask = tl.load(step).to(tl.int64), channels < CHANNELS
    if token >= 0:
        offset = tl.load(step + step_count)
        source, target = tl.load(step + 2 * step_count).to(tl.int64), tl.load(step + 3 * step_count).to(tl.int64)
        pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(inputs.dtype.element_ty)), 16) + channels
        total = tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            if offset + tap >= TAPS - 1:
                earlier = tl.load(step + tap - (TAPS - 1)).to(tl.int64)
                values = tl.load(inputs + earlier * input_stride + channels, mask=mask, other=0.0)
            else:
                values = tl.load(pool + (source * (TAPS - 1) + offset + tap) * CHANNELS, mask=mask, other=0.0)
            if tap > 0:
                if target > 0:
                    tl.store(pool + (target * (TAPS - 1) + tap - 1) * CHANNELS, values, mask=mask)
            total += values.to(tl.float32) * tl.load(weight + channels * TAPS + tap, mask=mask, other=0.0).to(
                tl.float32
            )
        tl.store(outputs + token * CHANNELS + channels, total * tl.sigmoid(total), mask=mask)


def convolve_spans(inputs: Tensor, weight: Tensor, steps: Tensor, address: Tensor) -> Tensor:
    """silu of the causal convolution of `inputs` [tokens, channels]. The pool is [rows, taps - 1, channels]."""
    outputs, channel_count = inputs.new_empty(inputs.shape), inputs.shape[1]
    _convolve_kernel[steps.shape[1], triton.cdiv(channel_count, CHANNEL_BLOCK)](
        inputs, weight, steps, address, outputs, inputs.stride(0), steps.shape[1],
        channel_count, weight.shape[-1], CHANNEL_BLOCK,
    )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["step_count"])
def _delta_rule_kernel(
    inputs, decays, betas, steps, span_offsets, address, outputs, step_count,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
):  # fmt: skip
    head, span = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(span_offsets + span), tl.load(span_offsets + span + 1)
    if start < stop:
        key_dims, value_dims = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
        key_mask, value_mask = key_dims < KEY_DIM, value_dims < VALUE_DIM
        pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)
        pointers = pool + (head * VALUE_DIM + value_dims[:, None]) * KEY_DIM + key_dims[None, :]
        state_mask = value_mask[:, None] & key_mask[None, :]
        source = tl.load(steps + 2 * step_count + start).to(tl.int64)
        state = tl.load(pointers + source * (HEADS * VALUE_DIM * KEY_DIM), mask=state_mask, other=0.0)
        key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
        value_columns = head * VALUE_DIM + value_dims
        for step in tl.range(start, stop, num_stages=3):
            token = tl.load(steps + step).to(tl.int64)
            row = inputs + token * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
            query = tl.load(row + key_columns, mask=key_mask, other=0.0).to(tl.float32)
            key = tl.load(row + KEY_HEADS * KEY_DIM + key_columns, mask=key_mask, other=0.0).to(tl.float32)
            value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + value_columns, mask=value_mask, other=0.0).to(tl.float32)
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            state *= tl.exp(tl.load(decays + token * HEADS + head))
            delta = (value - tl.sum(state * key[None, :], 1)) * tl.load(betas + token * HEADS + head).to(tl.float32)
            state += delta[:, None] * key[None, :]
            output = tl.sum(state * query[None, :], 1)
            tl.store(outputs + token * (HEADS * VALUE_DIM) + value_columns, output, mask=value_mask)
            target = tl.load(steps + 3 * step_count + step).to(tl.int64)
            if target > 0:
                tl.store(pointers + target * (HEADS * VALUE_DIM * KEY_DIM), state, mask=state_mask)


def apply_delta_rule(
    inputs: Tensor,
    decays: Tensor,
    betas: Tensor,
    steps: Tensor,
    span_offsets: Tensor,
    address: Tensor,
    key_dim: int,
    value_dim: int,
) -> Tensor:
    """`inputs` is [tokens, queries + keys + values]; `decays` (logarithms) and `betas` are [tokens, heads].

    The pool is [rows, heads, value_dim, key_dim]. Return [tokens, heads * value_dim].
    """
    head_count = decays.shape[1]
    outputs = inputs.new_empty(len(inputs), head_count * value_dim)
    key_head_count = (inputs.shape[1] - outputs.shape[1]) // (2 * key_dim)
    _delta_rule_kernel[triton.cdiv(value_dim, VALUE_BLOCK), head_count, len(span_offsets) - 1](
        inputs, decays, betas, steps, span_offsets, address, outputs, steps.shape[1],
        key_head_count, head_count, key_dim, value_dim, triton.next_power_of_2(key_dim), VALUE_BLOCK,
        num_warps=RECURRENCE_WARPS,
    )  # fmt: skip
    return outputs
