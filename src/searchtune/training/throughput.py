"""Training throughput: tokens per second, model FLOPs utilization (MFU) and peak memory."""

import time
import timeit
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch

from searchtune.models.causal_lm import CausalLM
from searchtune.models.prefix_tree import PrefixTree
from searchtune.training.forward_backward import find_predictor_nodes
from searchtune.training.protocol import TrainingSample
from searchtune.types import Row

PEAK_MATRIX_SIZES = {"cpu": 1024, "mps": 2048, "cuda": 8192}


class ModelFlops:
    """Counts matrix multiplications only: linear layers, routed experts, softmax attention and the head."""

    def __init__(self, causal_lm: CausalLM) -> None:
        config = causal_lm.config
        model = causal_lm.model
        head = model.score if causal_lm.weights.has_value_head else model.get_output_embeddings()
        layers = torch.nn.ModuleList(causal_lm.checkpointing.layers)
        top_k = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 0) or 0
        expert_count = getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)
        active_expert_fraction = top_k / (expert_count or 1)
        # Each array is [forward, forward + backward].
        self._flops_per_token = _count_weight_flops(layers, active_expert_fraction)
        self._flops_per_logit_row = _count_weight_flops(head, 0)
        self._flops_per_key = np.zeros(2)
        if head_count := getattr(config, "num_attention_heads", 0):
            key_elements = sum(2 * layout.head_dim for layout in causal_lm.model_config.attention_layouts.values())
            # Attention has two matmuls in the forward pass, and four in the backward pass.
            self._flops_per_key += np.array([2, 6]) * head_count * key_elements

    def count_flops(self, token_count: int, key_count: int, logit_row_count: int, is_training: bool) -> float:
        """`key_count` is the sum of the tokens' context lengths."""
        forward_flops, training_flops = (
            token_count * self._flops_per_token
            + float(key_count) * self._flops_per_key
            + logit_row_count * self._flops_per_logit_row
        )
        return float(training_flops if is_training else forward_flops)


class ThroughputMeter:
    def __init__(self, causal_lm: CausalLM) -> None:
        self._device_context = causal_lm.device_context
        self._model_flops = ModelFlops(causal_lm)
        self._start_time = 0.0
        self._token_count = 0
        self._flop_count = 0.0

    def start(self) -> None:
        self._start_time = time.perf_counter()

    def record_work(self, trees: Sequence[PrefixTree], samples: Sequence[TrainingSample]) -> None:
        sequences = [sample.tokens for sample in samples]
        self._token_count = sum(len(tree.ids) for tree in trees)
        key_count = self._token_count + sum(int(tree.positions.sum()) for tree in trees)
        logit_row_count = sum(len(np.unique(find_predictor_nodes(tree, sequences))) for tree in trees)
        self._flop_count = self._model_flops.count_flops(self._token_count, key_count, logit_row_count, True)

    def stop(self) -> Row:
        device = self._device_context.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - self._start_time
        peak_flops = self._device_context.world_size * measure_peak_flops(device, self._device_context.dtype)
        return {
            "tokens_per_second": self._token_count / seconds,
            "mfu": self._flop_count / seconds / peak_flops,
            "peak_memory_gb": get_peak_memory(device) / 1e9,
        }


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = PEAK_MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
    seconds = min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=5))
    return 2 * size**3 / seconds


def get_peak_memory(device: torch.device) -> int:
    """Return the peak bytes since the process started: allocated tensors on CUDA, or else resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if psutil.WINDOWS:
        return int(psutil.Process().memory_info().peak_wset)  # type: ignore[attr-defined]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _count_weight_flops(module: torch.nn.Module, active_expert_fraction: float) -> Any:
    """Return the FLOPs per token as [forward, forward + backward]. A frozen weight needs no weight gradient."""
    flops = np.zeros(2)
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            fraction = active_expert_fraction if ".experts." in name else 1
            flops += fraction * weight.numel() * np.array([2, 6 if weight.requires_grad else 4])
    return flops
