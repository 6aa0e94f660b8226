"""A roofline model: the minimum time in which this machine could sample and train on a set of rollouts."""

import sys
import timeit

import numpy as np
import torch

from searchtune.models.prefix_tree import pack_prefix_trees
from searchtune.training.forward_backward import find_predictor_nodes, get_input_ids
from searchtune.training.throughput import ModelFlops, measure_peak_flops


class RooflineModel:
    """Counts matmuls at the measured peak FLOP/s, and decoding's memory traffic at the measured bandwidth."""

    def __init__(self, causal_lm):
        self._device = causal_lm.device_context.device
        self._dtype = causal_lm.device_context.dtype
        self.peak_flops = measure_peak_flops(self._device, self._dtype)
        self.bandwidth = measure_bandwidth(self._device)
        self._model_flops = ModelFlops(causal_lm)
        itemsize = self._dtype.itemsize
        weights = [*causal_lm.model.base_model.layers.parameters(), causal_lm.model.get_output_embeddings().weight]
        self._weight_bytes = itemsize * sum(weight.numel() for weight in weights)
        self._slot_bytes = causal_lm.model_config.count_slot_bytes(itemsize)
        self._state_bytes = causal_lm.model_config.count_state_bytes(itemsize)

    def estimate_read_seconds(self, pass_count, slot_reads, token_count):
        """Seconds to read the weights `pass_count` times and `slot_reads` KV slots, and update a state per token."""
        state_bytes = 2 * token_count * self._state_bytes
        return (pass_count * self._weight_bytes + slot_reads * self._slot_bytes + state_bytes) / self.bandwidth

    def estimate_step_seconds(self, sequences):
        # A shared host's speed varies, so the peak is the best seen so far.
        self.peak_flops = max(
            self.peak_flops, *(measure_peak_flops.__wrapped__(self._device, self._dtype) for _ in range(5))
        )
        tree = next(pack_prefix_trees([get_input_ids(sequence) for sequence in sequences], sys.maxsize))
        has_logits, read_counts = np.zeros(len(tree.ids), bool), np.zeros(len(tree.ids), np.int64)
        has_logits[find_predictor_nodes(tree, sequences)] = True
        for index, sequence in enumerate(sequences):
            path, predictors = tree.paths[index], np.array(sequence.completion_indices) - 1
            # A node is read at each later pass of a rollout, but only once for all the rollouts that share it.
            later_passes = len(predictors) - np.searchsorted(predictors, np.arange(len(path)))
            read_counts[path] = np.maximum(read_counts[path], later_passes)

        def estimate_matmul_seconds(nodes, is_training):
            counts = nodes.sum(), (tree.positions[nodes] + 1).sum(), (nodes & has_logits).sum()
            return self._model_flops.count_flops(*counts, is_training) / self.peak_flops

        pass_count = max(len(sequence.completion_indices) for sequence in sequences)
        read_seconds = self.estimate_read_seconds(pass_count, int(read_counts.sum()), int(has_logits.sum()))
        sampling_seconds = estimate_matmul_seconds(~has_logits, False) + max(
            estimate_matmul_seconds(has_logits, False), read_seconds
        )
        return float(sampling_seconds + estimate_matmul_seconds(np.ones_like(has_logits), True))


def measure_bandwidth(device):
    """Return the bytes per second that a sum reads."""
    block = torch.ones(2**30 if device.type == "cuda" else 2**27, device=device)
    return block.nbytes / min(timeit.repeat(lambda: block.sum().item(), number=1, repeat=5))
