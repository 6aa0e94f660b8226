"""Every Triton kernel against a torch reference: on a GPU, or else under Triton's interpreter."""

import subprocess
import sys
from dataclasses import replace
from os import environ
from random import Random

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu

from tests.support.markers import TRITON_DEVICE
from tests.support.paths import TESTS

pytest.importorskip("triton")

from searchtune.kernels import elementwise, gated_delta_net, grouped_matmul, paged_attention, sampling

pytestmark = [pytest.mark.gpu] if TRITON_DEVICE == "cuda" else []
seeds = pytest.mark.parametrize("seed", range(6))


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return Random(seed)


@pytest.fixture
def dtype(seed):
    """The interpreter has no bf16."""
    return torch.float32 if seed % 2 else torch.bfloat16 if TRITON_DEVICE == "cuda" else torch.float16


def make_random_tensor(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(TRITON_DEVICE, dtype)


def to_device(values, dtype=torch.int32):
    return torch.tensor(np.array(values), dtype=dtype, device=TRITON_DEVICE)


def get_address(pool):
    return to_device([pool.data_ptr()], torch.int64)


def assert_close(actual, expected, dtype):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype]
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def apply_reference_norm(values, weight):
    return values.double() * (values.double().square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight.double()


@seeds
def test_paged_attention_equals_softmax_attention(seed, rng, dtype, monkeypatch):
    monkeypatch.setattr(paged_attention, "MIN_CHUNK_TOKENS", 32)
    monkeypatch.setattr(paged_attention, "MAX_CHUNKS", 4)
    monkeypatch.setattr(paged_attention, "MAX_DECODE_PROGRAMS", 7)
    kv_head_count, group_size, head_dim = rng.randint(1, 2), rng.choice([1, 3, 4, 7]), rng.choice([8, 24, 64, 256])
    head_count, window, softcap = kv_head_count * group_size, [None, 3, 50][seed % 3], 0.8 if seed in (1, 2) else None
    sinks = 3 * make_random_tensor(head_count) if seed in (2, 3, 4) else None
    config = paged_attention.AttentionConfig.from_shapes(head_count, kv_head_count, head_dim, dtype, window)
    config = replace(config, tile_queries=config.tile_queries + 5)
    pool, slots = (
        make_random_tensor(2048, 2, kv_head_count, head_dim, dtype=dtype),
        iter(rng.sample(range(1, 2048), 2047)),
    )
    pool[0] = torch.nan
    paths = [[]]
    for _ in range(11):  # each path branches from an earlier one
        prefix = rng.choice(paths)[: rng.choice([40, 100, 200])]
        paths.append(prefix + [next(slots) for _ in range(rng.randint(5, 90))])
    table = to_device([path + [0] * (300 - len(path)) for path in paths])
    tokens = [(row, len(path) - 1) for row, path in enumerate(paths)]  # the first is padding
    plan = paged_attention.plan_decode(*map(to_device, zip(*tokens, strict=True)), table, config)
    tiles = [(0, 0, 0, 0)]
    for row in (3, 11):
        count = min(rng.randint(1, len(paths[row])), config.tile_queries)
        tiles.append((count, row, len(tokens), len(paths[row]) - count))
        tokens += [(row, position) for position in range(len(paths[row]) - count, len(paths[row]))]
    queries = make_random_tensor(len(tokens), kv_head_count * group_size, head_dim, dtype=dtype)
    outputs = paged_attention.attend_paged(
        queries, get_address(pool), table, plan, to_device(tiles), 0.2, config, softcap, sinks
    )
    for query, output, (row, position) in list(zip(queries, outputs, tokens, strict=True))[1:]:
        keys, values = (
            pool[paths[row][: position + 1][-(window or 300) :]].double().repeat_interleave(group_size, dim=2).unbind(1)
        )
        scores = 0.2 * torch.einsum("hd,khd->hk", query.double(), keys)
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        weights /= weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks[:, None].exp())
        assert_close(output, torch.einsum("hk,khd->hd", weights, values), dtype)


def test_decode_reads_a_shared_prefix_once():
    config = paged_attention.AttentionConfig.from_shapes(4, 2, 16, torch.float32)
    prefix = 2 * paged_attention.MIN_CHUNK_TOKENS
    table = to_device([[*range(1, prefix + 1), *range(1000 * row, 1000 * row + 10)] for row in range(1, 9)])
    plan = paged_attention.plan_decode(to_device(range(8)), to_device([prefix + 9] * 8), table, config)
    items = plan.items[: plan.item_count.item()]
    assert (items[:, 4] - items[:, 3]).sum() == prefix + 8 * 10


@seeds
def test_rms_norm_equals_the_formula(rng, dtype):
    size, group_count = rng.choice([4, 24, 576]), rng.randint(1, 3)
    inputs, other = make_random_tensor(5, 2 * group_count * size, dtype=dtype).chunk(2, dim=1)
    weight = make_random_tensor(size, dtype=dtype)

    def compute_expected(values, offset):
        return apply_reference_norm(values.unflatten(1, (-1, size)), weight.double() + offset).flatten(1)

    gated = elementwise.apply_rms_norm(inputs, weight, 1e-3, 0.0, gate=other)
    assert_close(gated, compute_expected(inputs, 0) * silu(other.double()), dtype)
    total = inputs + other
    assert_close(elementwise.apply_rms_norm(inputs, weight, 1e-3, 1.0, update=other), compute_expected(total, 1), dtype)
    assert torch.equal(inputs, total)


@seeds
def test_silu_and_mul_equals_the_formula(rng, dtype):
    inputs = make_random_tensor(3, 2 * rng.choice([5, 64, 1500]) + 6, dtype=dtype)[:, 6:]
    gate, up = inputs.double().chunk(2, dim=1)
    assert_close(elementwise.apply_silu_and_mul(inputs), silu(gate) * up, dtype)


@seeds
@pytest.mark.parametrize("is_normalized", [False, True])
def test_rotate_and_cache_equals_the_formula(rng, dtype, is_normalized):
    head_dim, rotary_dim = rng.choice([(8, 2), (24, 24), (256, 64)])
    queries, keys, values = make_random_tensor(4, 12, head_dim, dtype=dtype).split([6, 3, 3], dim=1)
    (cos, sin), weights = (
        make_random_tensor(2, 4, rotary_dim, dtype=dtype),
        make_random_tensor(2, head_dim, dtype=dtype),
    )
    pool, slots = make_random_tensor(9, 2, 3, head_dim, dtype=dtype), rng.sample(range(9), 4)
    expected_pool, norms = pool.double(), (*weights, 1e-3, 1.0) if is_normalized else ()

    def rotate_heads(heads, weight):
        heads = apply_reference_norm(heads, weight.double() + 1) if is_normalized else heads.double()
        first, second, rest = heads.tensor_split([rotary_dim // 2, rotary_dim], dim=-1)
        rotated = torch.cat((first, second), -1) * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]
        return torch.cat((rotated, rest), -1)

    expected_pool[slots] = torch.stack((rotate_heads(keys, weights[1]), values.double()), dim=1)
    outputs = elementwise.rotate_and_cache(
        queries[:, ::2], keys, values, cos, sin, to_device(slots), get_address(pool), *norms
    )
    assert_close(outputs, rotate_heads(queries[:, ::2], weights[0]), dtype)
    assert_close(pool, expected_pool, dtype)


@seeds
def test_sampling_inverts_the_cumulative_distribution(rng, dtype):
    size = rng.choice([7, 2048, 9000])
    logits = (3 * make_random_tensor(3, size + 5, dtype=dtype))[:, :size]
    logits[:, [0, -1]] = -torch.inf
    uniforms = [0.0, 1 - 2**-23, *(rng.random() for _ in range(10))]
    rows, temperatures = rng.choices(range(3), k=12), [1.0, 1.0, *rng.choices([0.0, 0.7, 1.0], k=10)]
    arguments = to_device(rows), to_device(temperatures, torch.float32), to_device(uniforms, torch.float32)
    samples = sampling.sample_tokens(logits, *arguments).tolist()
    for (token_id, logprob), row, temperature, uniform in zip(samples, rows, temperatures, uniforms, strict=True):
        probabilities, token_id = (logits[row].double() / (temperature or 1)).softmax(0), int(token_id)
        assert logprob == pytest.approx(probabilities[token_id].log().item(), abs=1e-4)
        assert probabilities[token_id] > 0
        if temperature:
            assert probabilities[:token_id].sum() - 1e-5 <= uniform <= probabilities[: token_id + 1].sum() + 1e-5
        else:
            assert token_id == probabilities.argmax()
    logits[:, size // 2] = torch.nan
    assert sampling.sample_tokens(logits, *arguments)[:, 1].isnan().all()


@seeds
def test_grouped_matmul_equals_per_assignment_products(seed, rng, dtype):
    expert_count, token_count = rng.choice([3, 8]), rng.choice([1, 9, 80])
    n, k = rng.choice([2, 70]), rng.choice([2, 100])
    experts = to_device(rng.choices(range(1, expert_count), k=2 * token_count), torch.int64)
    inputs = make_random_tensor(token_count * rng.randint(1, 2), k, dtype=dtype)
    weights, (sorted_experts, order) = make_random_tensor(expert_count, n, k, dtype=dtype), experts.sort()
    weights = weights.mT.contiguous().mT if seed > 2 else weights
    offsets = torch.searchsorted(sorted_experts, to_device(range(expert_count + 1), torch.int64))
    rows = inputs.double().repeat_interleave(len(experts) // len(inputs), dim=0)
    expected = torch.einsum("ak,ank->an", rows, weights[experts].double())
    assert_close(grouped_matmul.multiply_grouped(inputs, weights, order, offsets), expected, dtype)


def make_steps(rng):
    """Three spans, which start from rows 0 to 2 and store their last state in rows 3 to 5; and one padding step."""
    lengths = [1, rng.randint(2, 3), rng.randint(4, 9)]
    tokens = iter(rng.sample(range(sum(lengths)), sum(lengths)))
    spans = [[next(tokens) for _ in range(length)] for length in lengths]
    steps = [
        (token, offset, index, (3 + index) * (token == span[-1]))
        for index, span in enumerate(spans)
        for offset, token in enumerate(span)
    ]
    return spans, to_device([*steps, (-1, 0, 0, 0)]).T.contiguous(), to_device(np.cumsum([0, *lengths, 0]))


@seeds
def test_convolution_equals_conv1d(rng, dtype):
    (spans, steps, _), channel_count = make_steps(rng), rng.choice([12, 1100])
    inputs = make_random_tensor(steps.shape[1] - 1, channel_count + 4, dtype=dtype)[:, :channel_count]
    weight, pool = (
        make_random_tensor(channel_count, 1, 4, dtype=dtype),
        make_random_tensor(6, 3, channel_count, dtype=dtype),
    )
    before = pool.clone()
    outputs = gated_delta_net.convolve_spans(inputs, weight, steps, get_address(pool))
    for index, span in enumerate(spans):
        history = torch.cat((before[index], inputs[span]))
        assert_close(outputs[span], silu(conv1d(history.double().T, weight.double(), groups=channel_count)).T, dtype)
        assert torch.equal(pool[3 + index], history[-3:])
    assert torch.equal(pool[:3], before[:3])


@seeds
def test_delta_rule_equals_the_recurrence(rng, dtype):
    (spans, steps, offsets), (key_dim, value_dim) = make_steps(rng), rng.choice([(8, 4), (24, 40)])
    inputs = make_random_tensor(steps.shape[1] - 1, 4 * key_dim + 4 * value_dim, dtype=dtype)
    decays, betas = -make_random_tensor(len(inputs), 4).abs(), make_random_tensor(len(inputs), 4, dtype=dtype).sigmoid()
    pool = make_random_tensor(6, 4, value_dim, key_dim)
    before = pool.double()
    outputs = gated_delta_net.apply_delta_rule(
        inputs, decays, betas, steps, offsets, get_address(pool), key_dim, value_dim
    )
    for index, span in enumerate(spans):
        state = before[index]
        for token in span:
            query, key, value = inputs[token].double().split([2 * key_dim, 2 * key_dim, 4 * value_dim])
            query, key = (normalize(part.view(2, -1)).repeat_interleave(2, dim=0) for part in (query, key))
            state = state * decays[token].exp()[:, None, None]
            delta = (value.view(4, -1) - torch.einsum("hvk,hk->hv", state, key)) * betas[token][:, None]
            state = state + delta[:, :, None] * key[:, None]
            assert_close(outputs[token], torch.einsum("hvk,hk->hv", state, query).flatten() / key_dim**0.5, dtype)
        assert_close(pool[3 + index], state, torch.float32)
    assert torch.equal(pool[:3].double(), before[:3])


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="a GPU compiles the kernels in the other tests")
def test_every_kernel_compiles_within_the_shared_memory_of_each_architecture():
    environment = {name: value for name, value in environ.items() if name != "TRITON_INTERPRET"}
    script = TESTS / "support" / "compile_kernels.py"
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
