"""Weight synchronization from the trainer to the sampler: in process, on vLLM servers, or on Tinker."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Protocol
from uuid import uuid4

import torch
from torch import Tensor

from searchtune.inference.data_parallel import DataParallelSampler, EngineReplica
from searchtune.inference.engine import InferenceEngine
from searchtune.inference.vllm import VllmSampler, VllmServer
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.directory import ModelDirectory
from searchtune.models.families import get_text_model
from searchtune.settings.training import RlSettings
from searchtune.training.optimizer import gather_full_tensor
from searchtune.training.protocol import Trainer
from searchtune.training.trainer import LocalTrainer
from searchtune.types import Sampler, SampleRequest, TokenSequence
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import RunError
from searchtune.utils.files import annotate_write_errors, remove_path

if TYPE_CHECKING:
    from searchtune.inference.tinker import TinkerSampler
    from searchtune.training.tinker import TinkerTrainer

SAMPLER_DIRECTORY = "sampler"
PROBE_COUNT = 8
PROBE_TOKENS = 32
MIN_DETECTABLE_LOGPROB_CHANGE = 0.02
"""A mean change of the trainer's logprobs that is too large for a server's rounding to hide."""


class WeightSync(Protocol):
    shares_device: bool
    """If true, the sampler cannot run during a training step."""

    @property
    def sampler(self) -> Sampler: ...

    def update_weights(self) -> None:
        """Load the trainer's current weights into the inference engine."""

    def wake_up(self) -> None:
        """Acquire device memory before sampling."""

    def sleep(self) -> None:
        """Release device memory after sampling."""

    def close(self) -> None: ...


class InProcessWeightSync:
    """The engine shares the trainer's weights, unless they are sharded or quantized: then each rank has a full copy."""

    shares_device = True

    def __init__(self, trainer: LocalTrainer, settings: RlSettings, temporary_directory: Path) -> None:
        self._trainer = trainer
        self._quantization_bits = settings.sampler_bits
        self._replica: EngineReplica | None = None
        self.sampler: InferenceEngine | DataParallelSampler
        is_sharded = trainer.causal_lm.device_context.world_size > 1
        if not (is_sharded or self._quantization_bits):
            self.sampler = InferenceEngine(trainer.causal_lm, settings.loss.replay_routing)
            return
        model_directory = trainer.model_config.directory
        if trainer.causal_lm.weights.adapter:  # a new adapter is not on disk yet
            trainer.save_model(temporary_directory)
            model_directory = ModelDirectory(temporary_directory)
        options = settings.agent, settings.runtime, settings.loss.replay_routing
        if is_sharded:
            self.sampler = DataParallelSampler(model_directory, *options)
            self._replica = self.sampler.replica
        else:
            self._replica = EngineReplica(model_directory.name, *options)
            self.sampler = self._replica.engine
        remove_path(temporary_directory)

    def update_weights(self) -> None:
        if self._replica:
            self._trainer.collective_rpc(_update_replica, self._trainer, self._replica, self._quantization_bits)

    def wake_up(self) -> None:
        """No-op: the engine wakes up at its first request."""

    def sleep(self) -> None:
        self.sampler.sleep()  # unfinished rollouts would otherwise keep the KV cache allocated

    def close(self) -> None:
        pass


class VllmWeightSync:
    """Saves the weights to disk for the servers to load, and verifies every update on prefixes of `probe_prompt`."""

    def __init__(
        self, trainer: LocalTrainer, settings: RlSettings, temporary_directory: Path, probe_prompt: list[int]
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        self._temporary_directory = temporary_directory
        self._probe_prompt = probe_prompt
        self.sampler = VllmSampler(trainer.model_config, settings.runtime)
        self.shares_device = settings.runtime.share_gpu
        self._previous_probes: dict[VllmServer, tuple[list[TokenSequence], list[list[float]]]] = {}
        """A server's probe sequences when they last changed, and the trainer's logprobs for them at that time."""

    def update_weights(self) -> None:
        self._remove_old_weights()
        # A path is never reused, even after a killed run: the server would keep its stale prefix cache.
        directory = self._temporary_directory / uuid4().hex[:12]
        with annotate_write_errors(directory):
            self._trainer.save_model(directory, self._trainer.causal_lm.device_context.dtype)
        self.sampler.load_model(ModelDirectory(directory))
        if not self._previous_probes and self._settings.temperature != 1:
            self.sampler.run_on_servers(VllmServer.check_temperature)
        for server in self.sampler.servers:
            self._verify_weights(server)

    def wake_up(self) -> None:
        if self.shares_device:
            self._trainer.free_memory()
        self.sampler.set_sleeping(False)

    def sleep(self) -> None:
        self.sampler.set_sleeping(True)

    def close(self) -> None:
        self._remove_old_weights()

    def _remove_old_weights(self) -> None:
        self.sampler.run_on_servers(lambda server: server.unload_adapters(self._temporary_directory))
        remove_path(self._temporary_directory)

    def _verify_weights(self, server: VllmServer) -> None:
        """Sample from fixed prompts with fixed seeds, and compare the server's logprobs with the trainer's."""
        temperature = self._settings.temperature
        full_prompt = self._probe_prompt[: self.sampler.context_tokens - PROBE_TOKENS]

        async def sample_probe(index: int) -> TokenSequence:
            # Prompts are truncated: a trained model's first tool call has such low entropy that similar weights agree.
            prompt = full_prompt[: 1 + len(full_prompt) * (index + 1) // PROBE_COUNT]
            completion = await self.sampler.sample_on_server(
                server, SampleRequest(prompt, PROBE_TOKENS, temperature, index)
            )
            sequence = TokenSequence(list(prompt), logprobs=completion.logprobs)
            sequence.append_completion(completion.ids)
            return sequence

        sequences = map_concurrently(sample_probe, range(PROBE_COUNT), PROBE_COUNT)
        trainer_logprobs = self._trainer.compute_logprobs(sequences, temperature)
        gap = _compute_mean_absolute_difference(trainer_logprobs, [sequence.logprobs for sequence in sequences])
        if not gap <= self._settings.runtime.max_sampler_gap:  # also true for NaN
            raise RunError(
                f"{server.address} disagrees with the trainer: logprobs differ by {gap:.3f} per token, "
                "more than `runtime.max_sampler_gap`. It may serve another model, or have ignored the weight update"
            )
        previous_sequences, previous_logprobs = self._previous_probes.get(server, ([], []))
        if sequences != previous_sequences:
            self._previous_probes[server] = sequences, trainer_logprobs
            return
        delta = _compute_mean_absolute_difference(trainer_logprobs, previous_logprobs)
        if delta > MIN_DETECTABLE_LOGPROB_CHANGE:
            raise RunError(
                f"{server.address}: weight update not applied: "
                f"trainer logprobs changed by {delta:.3f}, server logprobs did not"
            )


@dataclass
class TinkerWeightSync:
    trainer: "TinkerTrainer"
    sampler: "TinkerSampler"
    shares_device: bool = False

    def update_weights(self) -> None:
        self.sampler.client = self.trainer.create_sampling_client()

    def wake_up(self) -> None:
        pass

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        pass


def create_weight_sync(
    trainer: Trainer, output_directory: Path, settings: RlSettings, probe_prompt: list[int]
) -> WeightSync:
    if not isinstance(trainer, LocalTrainer):
        from searchtune.inference.tinker import TinkerSampler
        from searchtune.training.tinker import TinkerTrainer

        assert isinstance(trainer, TinkerTrainer)
        account = BillingAccount.from_settings(settings.grading, output_directory)
        return TinkerWeightSync(trainer, TinkerSampler(trainer.model_config, account))
    if settings.runtime.vllm:
        return VllmWeightSync(trainer, settings, output_directory / SAMPLER_DIRECTORY, probe_prompt)
    return InProcessWeightSync(trainer, settings, output_directory / SAMPLER_DIRECTORY)


@torch.no_grad()
def _update_replica(trainer: LocalTrainer, replica: EngineReplica, quantization_bits: int | None) -> None:
    """Runs on every rank. Weights are all-gathered one at a time, and never leave the device."""
    causal_lm = replica.causal_lm
    causal_lm.run_training_hooks()
    for name, shard in trainer.optimizer.weights.items():
        weight = gather_full_tensor(shard.detach().to(causal_lm.device_context.dtype))
        causal_lm.model.get_parameter(name).copy_(weight)
    if quantization_bits:
        for weight in get_text_model(causal_lm.model).layers.parameters():
            if weight.ndim > 1:
                weight.copy_(_fake_quantize(weight, quantization_bits))


def _fake_quantize(weight: Tensor, bits: int) -> Tensor:
    """Round to the nearest symmetric `bits`-bit level, with one absmax scale per row."""
    scale = weight.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.mul((weight / scale).round(), scale)


def _compute_mean_absolute_difference(first: list[list[float]], second: list[list[float]]) -> float:
    return fmean(abs(a - b) for rows in zip(first, second, strict=True) for a, b in zip(*rows, strict=True))
