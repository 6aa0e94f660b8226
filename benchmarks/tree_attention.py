"""Tree attention on a GPU, forward and backward: FlexAttention against variable-length FlashAttention."""

import argparse
import json
from pathlib import Path
from random import Random

import numpy as np
import torch
from triton.testing import do_bench

from searchtune.models.attention import ScoreOptions
from searchtune.models.attention.flex import FlexAttentionBackend
from searchtune.models.compile import configure_compiler
from searchtune.models.prefix_tree import pack_prefix_trees

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # Qwen3-4B's


class VarlenAttentionBackend:
    """Each sequence's new nodes are queries, and attend to a copy of the keys of its whole path."""

    def __init__(self, tree, device):
        paths = list(tree.paths.values())
        self._keys, self._max_length = torch.from_numpy(np.concatenate(paths)).to(device), max(map(len, paths))
        ends = [path[-1] + 1 for path in paths], np.cumsum(list(map(len, paths))).tolist()
        self._offsets = [torch.tensor([0, *values], dtype=torch.int32, device=device) for values in ends]

    def attend(self, query, key, value, options):
        key, value = (values[0].transpose(0, 1).index_select(0, self._keys) for values in (key, value))
        # The public `varlen_attn` has no grouped queries before torch 2.13.
        arguments = *self._offsets, self._max_length, self._max_length, 0.0, True, False
        return torch.ops.aten._flash_attention_forward(
            query[0].transpose(0, 1), key, value, *arguments, scale=options.scale
        )[0][None]


def make_trees():
    rng = Random(0)

    def branch(prefixes, count, length):
        return [prefix + rng.choices(range(1000), k=length) for prefix in prefixes * count]

    prompt = branch([[]], 1, 300)
    sequences = {
        "reasoning": branch(prompt, 6, 2500),
        "sharing": branch(branch(branch(prompt, 2, 800), 2, 800), 2, 900),
    }
    return {
        name: next(pack_prefix_trees(rows, 10**6))
        for name, rows in (sequences | {"long": branch([[]], 1, 16_000)}).items()
    }


def compare_backends(tree, device):
    shapes = [(1, len(tree.ids), count, HEAD_DIM) for count in (HEADS, KV_HEADS, KV_HEADS)]
    inputs = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    output_gradient, result, gradients = torch.randn_like(inputs[0]), {}, []
    for name, backend in (
        ("flex", FlexAttentionBackend(tree, device)),
        ("varlen", VarlenAttentionBackend(tree, device)),
    ):

        def run_pass(backend=backend):
            outputs = backend.attend(*(values.transpose(1, 2) for values in inputs), ScoreOptions(HEAD_DIM**-0.5))
            return torch.autograd.grad(outputs, inputs, output_gradient)

        gradients.append(torch.cat([gradient.flatten().float() for gradient in run_pass()]))
        result[f"{name}_ms"] = do_bench(run_pass, return_mode="median")
    return result | {"relative_difference": ((gradients[0] - gradients[1]).norm() / gradients[0].norm()).item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--json", type=Path, help="write the result to this file")
    options, _ = parser.parse_known_args()
    configure_compiler()
    result = {name: compare_backends(tree, options.device) for name, tree in make_trees().items()}
    print(json.dumps(result, indent=1))
    if options.json:
        options.json.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
