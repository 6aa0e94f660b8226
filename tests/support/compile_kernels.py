"""Compiles every Triton kernel ahead of time, as released models launch it. It needs no GPU, and no interpreter."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from searchtune.kernels import elementwise, gated_delta_net, grouped_matmul, paged_attention, sampling

SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Heads, KV heads, head_dim, dtype, window, softcap and sinks.
ATTENTION_SHAPES = [
    (9, 3, 64, torch.bfloat16, 128, 50.0, torch.empty(9, dtype=torch.bfloat16)),
    (32, 8, 128, torch.bfloat16, None, None, None),
    (16, 2, 256, torch.bfloat16, None, None, None),
    (16, 4, 256, torch.float32, None, None, None),
]
RARE_ATTENTION_SHAPES = [  # gpt-oss, Gemma 2 and Gemma 4; compiled with `--all`
    (64, 8, 64, torch.bfloat16, 128, None, torch.empty(64, dtype=torch.bfloat16)),
    (16, 8, 256, torch.bfloat16, 4096, 50.0, None),
    (32, 4, 512, torch.bfloat16, None, None, None),
    (16, 1, 512, torch.bfloat16, None, None, None),
]


def launch_kernels(shapes):
    def make_tensor(*shape, dtype=torch.bfloat16):
        return torch.empty(*shape, dtype=dtype)

    indices, address = make_tensor(64, dtype=torch.int32), make_tensor(2, dtype=torch.int64)
    table = make_tensor(64, 4096, dtype=torch.int32)
    tiles = make_tensor(4, 4, dtype=torch.int32)
    floats = make_tensor(64, 32, dtype=torch.float32)
    for head_count, kv_head_count, head_dim, dtype, window, softcap, sinks in shapes:
        config = paged_attention.AttentionConfig.from_shapes(head_count, kv_head_count, head_dim, dtype, window)
        plan = paged_attention.plan_decode(indices, indices, table, config)
        queries = make_tensor(64, head_count, head_dim, dtype=dtype)
        paged_attention.attend_paged(queries, address, table, plan, tiles, 0.1, config, softcap, sinks)
    elementwise.write_pages(make_tensor(64, 2048), indices, address)
    grouped_matmul.multiply_grouped(
        make_tensor(1024, 2880), make_tensor(8, 2880, 5760).mT, *make_tensor(2, 1024, dtype=torch.int64)
    )
    keys, rotation, states = make_tensor(64, 4, 256), make_tensor(64, 64), make_tensor(64, 8192)
    elementwise.rotate_and_cache(
        make_tensor(64, 16, 256), keys, keys, rotation, rotation, indices, address, make_tensor(256), make_tensor(256)
    )
    elementwise.apply_rms_norm(states, make_tensor(8192), 1e-6, 1.0, update=states)
    elementwise.apply_rms_norm(states, make_tensor(128), 1e-6, 0.0, gate=states)
    elementwise.apply_silu_and_mul(states)
    sampling.sample_tokens(make_tensor(1, 248_320), indices, floats, floats)
    for count in (64, 1024):
        order = make_tensor(count, dtype=torch.int64)
        grouped_matmul.multiply_grouped(make_tensor(count, 2048), make_tensor(8, 1536, 2048), order, order)
    gated_delta_net.convolve_spans(states, make_tensor(8192, 1, 4), tiles, address)
    gated_delta_net.apply_delta_rule(states, floats, make_tensor(64, 32), tiles, indices, address, 128, 128)


def compile_launch(kernel, *arguments, grid, warmup, **options):
    """Specializes on the arguments as a launch would, since alignment decides the pipelining and its memory."""
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values.pop(parameter.name)
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0):
            attributes[index,] = [["tt.divisibility", 16]]
    for capability, limit in SHARED_MEMORY_BYTES.items():
        source = ASTSource(kernel, signature, constants, attributes)
        shared = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=values).metadata.shared
        print(f"{kernel.__name__} sm_{capability}: {shared} bytes of shared memory")
        assert shared <= limit
    compiled_names.add(kernel.__name__)


if __name__ == "__main__":
    compiled_names = set()
    JITFunction.run = compile_launch
    launch_kernels(ATTENTION_SHAPES + (RARE_ATTENTION_SHAPES if "--all" in sys.argv else []))
    modules = elementwise, gated_delta_net, grouped_matmul, paged_attention, sampling
    assert compiled_names == {name for module in modules for name in vars(module) if name.endswith("_kernel")}
