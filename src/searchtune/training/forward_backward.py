"""Forward and backward passes over one micro-batch, packed as a prefix tree."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from searchtune.models.causal_lm import CausalLM
from searchtune.models.moe import hook_routers, replay_routes
from searchtune.models.prefix_tree import PrefixTree, pack_prefix_trees
from searchtune.training.exact_kl import TeacherRows, compute_kl_gradient
from searchtune.training.loss import LossTargets, compute_loss_gradient
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.types import TokenSequence

HEAD_CHUNK_LOGITS = {"cpu": 1_000_000}
DEFAULT_HEAD_CHUNK_LOGITS = 2**26


def get_input_ids(tokens: TokenSequence) -> list[int]:
    """Return the ids before the last completion token; later ids do not affect the loss."""
    return tokens.ids[: tokens.completion_indices[-1]]


def find_predictor_nodes(tree: PrefixTree, sequences: Sequence[TokenSequence]) -> np.ndarray:
    """Return the node whose logits predict each completion token in `tree`, in the order of `sequences`."""
    return np.concatenate(
        [tree.paths[index][np.array(sequences[index].completion_indices) - 1] for index in sorted(tree.paths)]
    )


class MicroBatch:
    """Logits are materialized for one block of nodes at a time, and overwritten in place by their gradient."""

    def __init__(self, causal_lm: CausalLM, samples: Sequence[TrainingSample], temperature: float) -> None:
        self._causal_lm = causal_lm
        self._samples = samples
        self._temperature = temperature
        sequences = [sample.tokens for sample in samples]
        [self.tree] = pack_prefix_trees([get_input_ids(sequence) for sequence in sequences], sys.maxsize)

        # The LM head computes one row of logits per distinct predictor node, so the targets are sorted by row.
        predictor_nodes = find_predictor_nodes(self.tree, sequences)
        nodes, rows, target_counts = np.unique(predictor_nodes, return_inverse=True, return_counts=True)
        order = np.argsort(rows, kind="stable")
        token_ids = np.concatenate([np.array(sequence.ids)[sequence.completion_indices] for sequence in sequences])
        # Rollouts that sampled the same token at a node share one logit.
        _, logit_indices = np.unique(rows * causal_lm.vocabulary_size + token_ids, return_inverse=True)
        self._nodes = causal_lm.to_tensor(nodes)  # [rows]
        self._target_rows = causal_lm.to_tensor(rows[order])  # [targets]
        self._target_order = causal_lm.to_tensor(order)  # [targets]
        self._logit_indices = causal_lm.to_tensor(logit_indices[order])  # [targets]
        self._target_offsets: list[int] = [0, *target_counts.cumsum().tolist()]  # [rows + 1]

        device = causal_lm.device_context.device
        self._targets = LossTargets.from_samples(samples, device)[self._target_order]
        chunk_logits = HEAD_CHUNK_LOGITS.get(device.type, DEFAULT_HEAD_CHUNK_LOGITS)
        self._chunk_rows = max(1, chunk_logits // causal_lm.config.vocab_size)

    @torch.no_grad()
    def compute_logprobs(self) -> list[list[float]]:
        sorted_logprobs = self._compute_all_logprobs(self._causal_lm.compute_tree_hidden_states(self.tree)[self._nodes])
        logprobs = torch.empty_like(sorted_logprobs).index_copy_(0, self._target_order, sorted_logprobs).cpu()
        return [
            part.tolist()
            for part in logprobs.split([len(sample.tokens.completion_indices) for sample in self._samples])
        ]

    @torch.no_grad()
    def run_teachers(self, teachers: Mapping[str, CausalLM]) -> list[TeacherRows]:
        """Run the decoder of each teacher that has a sample. Under FSDP, every rank must run every teacher."""
        teacher_rows = []
        for name, teacher in teachers.items():
            sample_weights = [sample.teacher_weight * (sample.teacher_name == name) for sample in self._samples]
            if any(sample_weights) or teacher.device_context.world_size > 1:
                weights = teacher.to_tensor(sample_weights).float()[self._targets.sample_indices]
                row_weights, token_counts = (
                    weights.new_zeros(len(self._nodes)).index_add_(0, self._target_rows, values)
                    for values in (weights, weights.sign())
                )
                hidden_states = teacher.compute_tree_hidden_states(self.tree)[self._nodes]
                teacher_rows.append(TeacherRows(teacher, hidden_states, row_weights, token_counts))
        return teacher_rows

    def backward(self, objective: Objective, budget_bytes: int, teachers: Sequence[TeacherRows] = ()) -> Tensor:
        """Accumulate the gradient. Return the totals of `compute_loss_gradient` and then the exact KL, of shape [4].

        No value is copied to the host, so there is no GPU synchronization between the forward and backward passes.
        """
        causal_lm = self._causal_lm
        with self._replay_routing():  # includes the backward pass, which may recompute layers
            causal_lm.checkpointing.start_pass(len(self.tree.ids), budget_bytes)
            hidden_states = causal_lm.compute_tree_hidden_states(self.tree)[self._nodes]
            sequence_log_ratios = None
            if objective.loss.ratio == "sequence":
                sequence_log_ratios = self._targets.compute_sequence_log_ratios(
                    self._compute_all_logprobs(hidden_states), len(self._samples)
                )
            totals = hidden_states.new_zeros(4, dtype=torch.float32)
            block_gradients = []
            for first_row, block in self._split_blocks(hidden_states):
                head_outputs = causal_lm.apply_head(block)
                logits = head_outputs.detach()
                targets = self._targets[self._get_target_slice(first_row, len(block))]
                logprobs, normalizers = self._compute_block_logprobs(first_row, logits)
                gradient, block_totals = compute_loss_gradient(logprobs, targets, objective.loss, sequence_log_ratios)
                if teachers:
                    kl_gradient, kl_totals = compute_kl_gradient(
                        logits, first_row, teachers, self._temperature, self._chunk_rows
                    )
                    totals[::3] += kl_totals
                self._write_logit_gradient(first_row, logits, normalizers, logprobs, gradient / self._temperature)
                head_outputs.backward(logits.add_(kl_gradient) if teachers else logits)
                totals[:3] += block_totals
                block_gradients.append(block.grad)
            hidden_states.backward(torch.cat([gradient for gradient in block_gradients if gradient is not None]))
        return totals

    def _get_target_slice(self, first_row: int, row_count: int) -> slice:
        return slice(self._target_offsets[first_row], self._target_offsets[first_row + row_count])

    def _compute_block_logprobs(self, first_row: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logprobs [targets] and the logsumexp [rows] of a block of `logits` [rows, vocabulary]."""
        target_slice = self._get_target_slice(first_row, len(logits))
        scale = logits.new_full((), 1 / self._temperature, dtype=torch.float32)
        rows = self._target_rows[target_slice] - first_row
        vocabulary_size = self._causal_lm.vocabulary_size
        normalizers = torch.cat(self._map_chunks(_compute_normalizers, [logits], scale, vocabulary_size))
        return logits[rows, self._targets.token_ids[target_slice]].float() * scale - normalizers[rows], normalizers

    def _write_logit_gradient(
        self, first_row: int, logits: Tensor, normalizers: Tensor, logprobs: Tensor, weights: Tensor
    ) -> None:
        """Overwrite `logits` with the sum over targets of weight * (one-hot - softmax)."""
        target_slice = self._get_target_slice(first_row, len(logits))
        scale = logits.new_full((), 1 / self._temperature, dtype=torch.float32)
        rows = self._target_rows[target_slice] - first_row
        row_weights = torch.zeros_like(normalizers).index_add_(0, rows, weights)
        self._map_chunks(_write_softmax, [logits, normalizers, -row_weights], scale, self._causal_lm.vocabulary_size)
        # The two terms nearly cancel for a high-probability token, so they are subtracted in fp32.
        indices = self._logit_indices[target_slice]
        logit_weights = weights.new_zeros(len(self._target_rows)).index_add_(0, indices, weights)[indices]
        target_gradients = logit_weights - row_weights[rows] * logprobs.exp()
        logits[rows, self._targets.token_ids[target_slice]] = target_gradients.to(logits.dtype)

    def _map_chunks(self, function: Callable[..., Any], tensors: list[Tensor], *arguments: Any) -> list[Any]:
        """Apply `function` to chunks of rows, which bounds its fp32 copy of the logits. Compiled, it makes no copy."""
        if self._causal_lm.checkpointing.compiled_forward and tensors[0].is_cuda:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return [_compile_function(function)(*tensors, *arguments)]
        chunks = zip(*(tensor.split(self._chunk_rows) for tensor in tensors), strict=True)
        return [function(*chunk, *arguments) for chunk in chunks]

    @torch.no_grad()
    def _compute_all_logprobs(self, hidden_states: Tensor) -> Tensor:
        return torch.cat(
            [
                self._compute_block_logprobs(first_row, self._causal_lm.apply_head(block))[0]
                for first_row, block in self._split_blocks(hidden_states)
            ]
        )

    def _split_blocks(self, hidden_states: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Every block allocates a [vocabulary, hidden] gradient for the LM head, so its logits may be that large."""
        row_count = max(self._chunk_rows, hidden_states.shape[1])
        for first_row in range(0, len(hidden_states), row_count):
            yield first_row, hidden_states[first_row : first_row + row_count].detach().requires_grad_()

    def _replay_routing(self) -> AbstractContextManager[None]:
        """If rollouts share a node but were routed to different experts, one rollout's routing is used for all."""
        first_routes = self._samples[0].tokens.routes
        if not first_routes:
            return nullcontext()
        routes = np.empty((len(self.tree.ids), *first_routes[0].shape[1:]), np.int16)  # [nodes, layers, top_k]
        for index, path in self.tree.paths.items():
            routes[path] = np.concatenate(self._samples[index].tokens.routes)[: len(path)]
        return hook_routers(self._causal_lm.model, partial(replay_routes, self._causal_lm.to_tensor(routes)))


def _compute_normalizers(logits: Tensor, scale: Tensor, vocabulary_size: int) -> Tensor:
    """Many LM heads are padded beyond the tokenizer's `vocabulary_size`; the padding is excluded."""
    return (logits[:, :vocabulary_size].float() * scale).logsumexp(dim=1)


def _write_softmax(logits: Tensor, normalizers: Tensor, weights: Tensor, scale: Tensor, vocabulary_size: int) -> None:
    values = (logits.float() * scale).sub_(normalizers[:, None]).exp_().mul_(weights[:, None])
    if logits.shape[1] > vocabulary_size:
        values.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= vocabulary_size, 0)
    logits.copy_(values)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
