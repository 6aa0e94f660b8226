"""The local trainer: it partitions samples into micro-batches, accumulates their gradient and steps the optimizer."""

import gc
from collections.abc import Callable, Iterable, Sequence
from math import ceil, isfinite
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from searchtune.models.causal_lm import CausalLM
from searchtune.models.compile import compile_layers, should_compile
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.models.prefix_tree import PrefixTree, pack_prefix_trees
from searchtune.models.weights import ModelWeights
from searchtune.settings.training import TrainSettings
from searchtune.training.checkpoints import OPTIMIZER_DIRECTORY
from searchtune.training.forward_backward import MicroBatch, get_input_ids
from searchtune.training.loss import compute_loss_metrics
from searchtune.training.optimizer import BYTES_PER_TRAINED_PARAMETER, Optimizer
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.throughput import ThroughputMeter
from searchtune.types import Row, TokenSequence
from searchtune.utils.errors import RunError
from searchtune.utils.logging import logger

MICRO_BATCH_TOKEN_RANGES = {"cpu": (2048, 4096), "mps": (2048, 4096), "cuda": (4096, 16384)}
# Primes, so that the compiler cannot unify them with a layer's size. A second length makes FlexAttention dynamic.
WARM_UP_LENGTHS = {"cpu": [331], "cuda": [4099, 4507]}
# FSDP all-gathers are collective, so an idle rank runs a dummy micro-batch.
_DUMMY_MICRO_BATCH = [TrainingSample(TokenSequence([0, 0], [1]), 0.0)]

type _Partition = list[list[list[int]]]
"""Sample indices, by rank and then by micro-batch."""


class LocalTrainer:
    def __init__(self, causal_lm: CausalLM, max_grad_norm: float = 1.0) -> None:
        self.causal_lm = causal_lm
        self.model_config = causal_lm.model_config
        self.update_count = 0
        device_context = causal_lm.device_context
        # FSDP makes the low-precision copies itself.
        compute_dtype = device_context.dtype if device_context.world_size == 1 else None
        self.optimizer = Optimizer(causal_lm.model, compute_dtype, max_grad_norm)
        self.micro_batch_tokens = device_context.settings.micro_batch_tokens or self._estimate_micro_batch_tokens()
        self._activation_budget_fraction = 1.0
        self._meter = ThroughputMeter(causal_lm)
        if self.optimizer.weights and causal_lm.shares_prefixes and should_compile(causal_lm.model, device_context):
            compile_layers(causal_lm.checkpointing, self._warm_up)

    def step(self, samples: Sequence[TrainingSample], learning_rate: float, objective: Objective) -> Row:
        self._meter.start()
        metrics = self.accumulate_gradients(samples, objective)
        grad_norm = self.collective_rpc(self._step_optimizer, learning_rate)[0] if metrics["computed_tokens"] else 0.0
        if grad_norm and isfinite(grad_norm):
            self.update_count += 1
        return metrics | {"grad_norm": grad_norm} | self._meter.stop()

    def accumulate_gradients(self, samples: Sequence[TrainingSample], objective: Objective) -> Row:
        """Accumulate the gradient. Token weights are already normalized, so it does not depend on the partition."""
        samples = [sample for sample in samples if sample.has_nonzero_weight]
        while True:
            partition, trees = self._partition_micro_batches(samples, _get_teacher_models(objective).values())
            micro_batches = _select_samples(samples, partition)
            try:
                totals_by_rank = self.collective_rpc(self._run_forward_backward, objective, per_rank=micro_batches)
                break
            except torch.OutOfMemoryError:
                if self.causal_lm.device_context.world_size > 1:  # the other ranks are inside a collective
                    raise
            self._reduce_memory_use(trees)  # outside the handler, whose traceback references the activations
        self._meter.record_work(trees, samples)
        *totals, teacher_kl = map(sum, zip(*totals_by_rank, strict=True))
        metrics = compute_loss_metrics(totals, samples)
        if objective.teachers:
            token_count = sum(len(sample.tokens.completion_indices) for sample in samples if sample.teacher_weight)
            metrics["teacher_kl"] = teacher_kl / token_count if token_count else None
        return metrics | {"computed_tokens": sum(len(tree.ids) for tree in trees)}

    def compute_logprobs(self, sequences: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        samples = [TrainingSample(sequence, 0.0) for sequence in sequences]
        partition, _ = self._partition_micro_batches(samples)
        outputs = self.collective_rpc(self._run_forward, temperature, per_rank=_select_samples(samples, partition))
        logprobs: list[list[float]] = [[] for _ in samples]
        for rank_indices, rank_outputs in zip(partition, outputs, strict=True):
            for indices, rows in zip(rank_indices, rank_outputs, strict=True):
                for index, row in zip(indices, rows, strict=False):  # a dummy micro-batch has a row but no index
                    logprobs[index] = row
        return logprobs

    def gather_weights(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Return the trainable weights, unsharded and on the CPU."""
        return self.collective_rpc(self._copy_weights_to_cpu, dtype)[0]

    def save_model(self, directory: Path, dtype: torch.dtype = torch.float32) -> None:
        self.causal_lm.weights.save_pretrained(directory, self.gather_weights(dtype))

    def save_checkpoint(self, directory: Path, include_optimizer: bool = True) -> None:
        self.save_model(directory)
        if include_optimizer:
            self.collective_rpc(self._save_optimizer_shard, directory.resolve() / OPTIMIZER_DIRECTORY)

    def restore_checkpoint(self, directory: Path) -> None:
        self.update_count += 1
        self.collective_rpc(self._load_weights, directory.resolve())
        if (directory / OPTIMIZER_DIRECTORY).exists():
            self.load_optimizer_state(directory)

    def load_optimizer_state(self, checkpoint_directory: Path) -> None:
        self.collective_rpc(self._load_optimizer_shard, checkpoint_directory.resolve() / OPTIMIZER_DIRECTORY)

    def delete_remote_checkpoint(self, checkpoint_directory: Path) -> None:
        """No-op: a local checkpoint has no remote data."""

    def free_memory(self) -> None:
        """Release cached GPU memory to another process on the same device."""
        self.collective_rpc(self._empty_cache)

    def collective_rpc[T](
        self, method: Callable[..., T], *arguments: Any, per_rank: Sequence[Any] | None = None
    ) -> list[T]:
        """Call a `method` of this trainer on every rank. Rank i gets `per_rank[i]` as its last argument."""
        return [method(*arguments, *(per_rank or ()))]

    def _partition_micro_batches(
        self, samples: Sequence[TrainingSample], teachers: Iterable[CausalLM] = ()
    ) -> tuple[_Partition, list[PrefixTree]]:
        """Return the partition, with the same number of micro-batches on every rank, and their prefix trees."""
        world_size = self.causal_lm.device_context.world_size
        sample_indices = [index for index, sample in enumerate(samples) if sample.tokens.completion_indices]
        input_ids = [get_input_ids(samples[index].tokens) for index in sample_indices]
        shares_prefixes = all(model.shares_prefixes for model in (self.causal_lm, *teachers))
        max_tokens = self.micro_batch_tokens if shares_prefixes else -1  # -1: one sequence per tree
        trees = list(pack_prefix_trees(input_ids, max_tokens))
        if world_size > 1:
            if 0 < len(trees) < world_size:
                tokens_per_rank = ceil(sum(len(tree.ids) for tree in trees) / world_size)
                trees = list(pack_prefix_trees(input_ids, min(max_tokens, tokens_per_rank)))
            # Ranks synchronize at every layer, so trees of similar size are scheduled together.
            trees.sort(key=lambda tree: -len(tree.ids))
        micro_batches = [[sample_indices[index] for index in tree.paths] for tree in trees]
        micro_batches += [[] for _ in range(-len(micro_batches) % world_size)]
        return [micro_batches[rank::world_size] for rank in range(world_size)], trees

    def _estimate_micro_batch_tokens(self) -> int:
        """Return the largest size that needs no recomputation.

        It depends on total memory, not free memory, so that a resumed run has the same rounding.
        """
        device_context = self.causal_lm.device_context
        parameter_bytes = 0
        for parameter in self.causal_lm.model.parameters():
            optimizer_bytes = BYTES_PER_TRAINED_PARAMETER if parameter.requires_grad else 0
            parameter_bytes += parameter.numel() * (optimizer_bytes + parameter.element_size())
        activation_bytes = (device_context.get_total_memory() - parameter_bytes // device_context.world_size) // 2
        min_tokens, max_tokens = MICRO_BATCH_TOKEN_RANGES[device_context.device.type]
        return max(min_tokens, min(max_tokens, activation_bytes // self.causal_lm.checkpointing.estimate_token_bytes()))

    def _reduce_memory_use(self, trees: list[PrefixTree]) -> None:
        self.optimizer.clear_gradients()  # the failed backward pass accumulated a partial gradient
        gc.collect()
        torch.cuda.empty_cache()
        largest_tree = max(trees, key=lambda tree: len(tree.ids))
        fraction = self._activation_budget_fraction
        if len(largest_tree.paths) > 1:
            self.micro_batch_tokens = len(largest_tree.ids) // 2
        elif not fraction:
            raise RunError(
                f"out of memory on one sequence of {len(largest_tree.ids):,} tokens; "
                "lower `agent.context_tokens`, or set `lora.rank`"
            )
        self._activation_budget_fraction = fraction / 2 if fraction > 1 / 4 else 0.0
        logger.warning(
            f"Out of memory; continuing with micro-batches of {self.micro_batch_tokens:,} tokens and more recomputation"
        )

    def _warm_up(self) -> None:
        """The shapes are fixed, so that the compiled kernels do not depend on the step at which a run resumes."""
        lengths = WARM_UP_LENGTHS[self.causal_lm.device_context.device.type]
        sequences = [
            TokenSequence([0] * (length + 1), list(range(length - length // 8, length + 1))) for length in lengths
        ]
        try:
            self._run_forward_backward(Objective(), [[TrainingSample(sequence, 1.0)] for sequence in sequences])
        finally:
            self.optimizer.clear_gradients()

    # The methods below run on every rank, through `collective_rpc`.

    def _run_forward_backward(self, objective: Objective, micro_batches: list[list[TrainingSample]]) -> list[float]:
        totals = self.causal_lm.to_tensor([0.0] * 4)
        if micro_batches:
            self.causal_lm.run_training_hooks()
            self.optimizer.allocate_gradients()
        budget_bytes = int(self._activation_budget_fraction * self.causal_lm.device_context.get_activation_budget())
        teachers = _get_teacher_models(objective)
        for samples in micro_batches:
            micro_batch = self._build_micro_batch(samples, objective.temperature)
            totals += micro_batch.backward(objective, budget_bytes, micro_batch.run_teachers(teachers))
        if self.causal_lm.device_context.world_size > 1:
            for teacher in teachers.values():
                teacher.body.reshard()  # FSDP reshards the root module only in a backward pass
        return totals.tolist()

    def _run_forward(self, temperature: float, micro_batches: list[list[TrainingSample]]) -> list[list[list[float]]]:
        return [self._build_micro_batch(samples, temperature).compute_logprobs() for samples in micro_batches]

    def _build_micro_batch(self, samples: list[TrainingSample], temperature: float) -> MicroBatch:
        return MicroBatch(self.causal_lm, samples or _DUMMY_MICRO_BATCH, temperature)

    def _step_optimizer(self, learning_rate: float) -> float:
        return self.optimizer.step(learning_rate)

    def _copy_weights_to_cpu(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", dtype) for name, weight in self.optimizer.weights.items()}

    def _load_weights(self, directory: Path) -> None:
        """Load a second model on the CPU, since transformers and peft rename and fuse the weights that they save."""
        device_context = self.causal_lm.device_context
        model_config = ModelConfig(ModelDirectory(directory), self.causal_lm.agent)
        weights = ModelWeights(model_config, device_context.dtype, TrainSettings(), device_context.rank > 0)
        self.causal_lm.run_training_hooks()
        self.optimizer.load_weights(dict(weights.model.named_parameters()))

    def _save_optimizer_shard(self, directory: Path) -> None:
        self.optimizer.save_state(directory)

    def _load_optimizer_shard(self, directory: Path) -> None:
        self.optimizer.load_state(directory)

    def _empty_cache(self) -> None:
        torch.cuda.empty_cache()


def _get_teacher_models(objective: Objective) -> dict[str, CausalLM]:
    return {name: cast(LocalTrainer, teacher).causal_lm for name, teacher in objective.teachers.items()}


def _select_samples(samples: Sequence[TrainingSample], partition: _Partition) -> list[list[list[TrainingSample]]]:
    return [[[samples[index] for index in indices] for indices in rank_indices] for rank_indices in partition]
