"""The matrix products of a mixture's experts. torch's `grouped_mm` reads its offsets on the host before sm_90."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _grouped_matmul_kernel(
    inputs, weights, order, offsets, outputs,
    REPEATS: tl.constexpr, EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    N_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile, experts = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(offsets + experts, mask=experts < EXPERTS, other=0)
    tile_counts = tl.cdiv(tl.load(offsets + experts + 1, mask=experts < EXPERTS, other=0) - starts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert < EXPERTS:
        first = tl.load(offsets + expert) + (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * BLOCK_M
        is_valid = first + tl.arange(0, BLOCK_M) < tl.load(offsets + expert + 1)
        rows = tl.load(order + first + tl.arange(0, BLOCK_M), mask=is_valid, other=0)
        columns = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            dims = start + tl.arange(0, BLOCK_K)[None, :]
            left = tl.load(inputs + (rows // REPEATS)[:, None] * K + dims, is_valid[:, None] & (dims < K), 0.0)
            pointers = weights + expert * (N * K) + columns[:, None] * N_STRIDE + dims * K_STRIDE
            right = tl.load(pointers, (columns < N)[:, None] & (dims < K), 0.0)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        tl.store(outputs + rows[:, None] * N + columns[None, :], total, mask=is_valid[:, None] & (columns < N)[None, :])


def multiply_grouped(inputs: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each assignment's input by its expert's weights [experts, n, k]. Return [assignments, n].

    Expert `e` has the assignments `order[offsets[e] : offsets[e + 1]]`. `inputs` has a row for each assignment, or for
    each token, whose assignments are consecutive. `weights` may be the transpose of a contiguous tensor.
    """
    (expert_count, n, k), assignment_count = weights.shape, len(order)
    outputs = inputs.new_empty(assignment_count, n)
    block_m, block_n = (16, 64) if assignment_count <= 16 * expert_count else (64, 128)
    tile_count = assignment_count // block_m + min(expert_count, assignment_count)
    _grouped_matmul_kernel[(tile_count * triton.cdiv(n, block_n),)](
        inputs, weights, order, offsets, outputs, assignment_count // len(inputs), expert_count, n, k,
        *weights.stride()[1:],
        triton.next_power_of_2(expert_count), block_m, block_n, 128 // inputs.itemsize, num_stages=4,
    )  # fmt: skip
    return outputs
