"""The trainer hosted by Tinker. Its losses are sums over tokens, so the token weights carry all normalization."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import Any
from uuid import uuid4

import tinker
import torch
from torch import Tensor

from searchtune.inference.tinker import delete_checkpoint, get_base_model, get_service_client, translate_tinker_errors
from searchtune.inference.tinker_billing import TinkerMeter
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import LossSettings, TrainSettings
from searchtune.training.loss import LossTargets, compute_loss_gradient, compute_loss_metrics
from searchtune.training.protocol import ADAM_BETAS, ADAM_EPSILON, Objective, TrainingSample
from searchtune.types import Row, TokenSequence
from searchtune.utils.errors import RunError

DEFAULT_LORA_RANK = 32


class TinkerTrainer:
    def __init__(
        self, model_config: ModelConfig, settings: TrainSettings, account: BillingAccount, resuming: bool
    ) -> None:
        self.model_config = model_config
        self.update_count = 0
        self._max_grad_norm = settings.max_grad_norm
        remote_checkpoint = model_config.directory.tinker_checkpoint
        self._base_model = get_base_model(model_config.directory)
        self._lora_rank = remote_checkpoint.get("rank") or settings.lora.rank or DEFAULT_LORA_RANK
        self._meter = TinkerMeter(self._base_model, account, training=True)
        with translate_tinker_errors():
            if not remote_checkpoint:
                # The LM head has no adapter, as in the local trainer.
                future = get_service_client().create_lora_training_client(
                    self._base_model, self._lora_rank, settings.seed % 2**31, train_unembed=False
                )
            elif resuming:
                future = get_service_client().create_training_client_from_state_with_optimizer(
                    remote_checkpoint["state"]
                )
            else:
                future = get_service_client().create_training_client_from_state(remote_checkpoint["state"])
            self._client = future.result()

    def step(self, samples: Sequence[TrainingSample], learning_rate: float, objective: Objective) -> Row:
        samples = [sample for sample in samples if sample.has_nonzero_weight]
        if not samples:
            return compute_loss_metrics([0, 0, 0], samples) | {"computed_tokens": 0, "grad_norm": 0.0}
        sequences = [sample.tokens for sample in samples]
        targets = LossTargets.from_samples(samples, torch.device("cpu"))
        loss_name, loss_inputs, loss_config = self._select_loss(sequences, targets, objective.loss)
        adam_params = tinker.AdamParams(
            learning_rate=learning_rate,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            eps=ADAM_EPSILON,
            grad_clip_norm=self._max_grad_norm,
        )
        token_count = _count_input_tokens(sequences)
        with self._meter.charge_training(token_count), translate_tinker_errors():
            self.update_count += 1  # the weights may change even if the responses are lost
            # Tinker runs requests in submission order, so both are sent before either result is awaited.
            backward_future = self._client.forward_backward(_build_data(sequences, loss_inputs), loss_name, loss_config)
            optimizer_future = self._client.optim_step(adam_params)
            logprobs = _extract_completion_logprobs(sequences, backward_future.result())
            optimizer_metrics = optimizer_future.result().metrics or {}
        _, totals = _evaluate_loss(_flatten_logprobs(logprobs), targets, objective.loss, len(samples))
        metrics = compute_loss_metrics(totals.tolist(), samples)
        if not isfinite(metrics["loss"] or 0):
            raise RunError("Tinker: the loss is not finite; resume from the last checkpoint")
        grad_norms = (value for name, value in optimizer_metrics.items() if "grad_norm" in name or "grad_l2" in name)
        return metrics | {"computed_tokens": token_count, "grad_norm": next(grad_norms, None)}

    def compute_logprobs(self, sequences: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        data = _build_data(
            sequences, {"weights": torch.ones(sum(len(sequence.completion_indices) for sequence in sequences))}
        )
        with self._meter.charge_training(_count_input_tokens(sequences)), translate_tinker_errors():
            return _extract_completion_logprobs(sequences, self._client.forward(data, "cross_entropy").result())

    def create_sampling_client(self) -> Any:
        """Return a client that samples from a snapshot of the current weights."""
        with translate_tinker_errors():
            return self._client.save_weights_and_get_sampling_client().result()

    def save_checkpoint(self, directory: Path, include_optimizer: bool = True) -> None:
        """Tinker's state always includes the optimizer."""
        name = f"searchtune-{uuid4().hex[:12]}"
        with translate_tinker_errors():
            futures = {"state": self._client.save_state(name), "sampler": self._client.save_weights_for_sampler(name)}
            remote_paths = {kind: future.result().path for kind, future in futures.items()}
        self.model_config.hf_config.save_pretrained(directory)
        remote_checkpoint = {"base_model": self._base_model, "rank": self._lora_rank} | remote_paths
        self.model_config.save_pretrained(directory, tinker=remote_checkpoint)

    def restore_checkpoint(self, directory: Path) -> None:
        self.update_count += 1
        state_path = ModelDirectory(directory).tinker_checkpoint["state"]
        with translate_tinker_errors():
            self._client = get_service_client().create_training_client_from_state_with_optimizer(state_path).result()

    def load_optimizer_state(self, checkpoint_directory: Path) -> None:
        """No-op: the optimizer state is loaded with the weights."""

    def delete_remote_checkpoint(self, checkpoint_directory: Path) -> None:
        remote_checkpoint = ModelDirectory(checkpoint_directory).tinker_checkpoint
        for path in (remote_checkpoint["state"], remote_checkpoint["sampler"]):
            delete_checkpoint(path)

    def _select_loss(
        self, sequences: Sequence[TokenSequence], targets: LossTargets, settings: LossSettings
    ) -> tuple[Any, dict[str, Tensor], dict[str, float] | None]:
        """Return the name, inputs and config of a built-in Tinker loss that has the same gradient as `settings`."""
        if not sequences[0].logprobs:
            return "cross_entropy", {"weights": targets.weights}, None
        if settings == LossSettings(minibatches=settings.minibatches, ratio_cap=settings.ratio_cap):
            inputs = {"logprobs": targets.sampler_logprobs, "advantages": targets.weights}
            if settings.ratio_cap:  # CISPO scales each token's gradient by its clamped ratio
                return "cispo", inputs, {"clip_low_threshold": 0.0, "clip_high_threshold": settings.ratio_cap}
            return "importance_sampling", inputs, None
        # Any other loss needs an extra forward pass. Relative to the current logprobs, every importance ratio is 1.
        current_logprobs = _flatten_logprobs(self.compute_logprobs(sequences, 1.0))
        gradient, _ = _evaluate_loss(current_logprobs, targets, settings, len(sequences))
        return "importance_sampling", {"logprobs": current_logprobs, "advantages": -gradient}, None


def _evaluate_loss(
    logprobs: Tensor, targets: LossTargets, settings: LossSettings, sample_count: int
) -> tuple[Tensor, Tensor]:
    sequence_log_ratios = None
    if settings.ratio == "sequence":
        sequence_log_ratios = targets.compute_sequence_log_ratios(logprobs, sample_count)
    return compute_loss_gradient(logprobs, targets, settings, sequence_log_ratios)


def _flatten_logprobs(logprobs: list[list[float]]) -> Tensor:
    return torch.tensor([logprob for row in logprobs for logprob in row])


def _count_input_tokens(sequences: Sequence[TokenSequence]) -> int:
    """Return the total length of the model inputs that `_build_data` creates."""
    return sum(sequence.completion_indices[-1] for sequence in sequences)


def _build_data(sequences: Sequence[TokenSequence], loss_inputs: dict[str, Tensor]) -> list[Any]:
    """Scatter `loss_inputs`, of shape [completion tokens], to the input positions that predict them; the rest is 0."""
    completion_lengths = [len(sequence.completion_indices) for sequence in sequences]
    split_inputs = {name: values.split(completion_lengths) for name, values in loss_inputs.items()}
    data = []
    for index, sequence in enumerate(sequences):
        token_ids = sequence.ids[: sequence.completion_indices[-1] + 1]
        positions = torch.tensor(sequence.completion_indices) - 1
        inputs: Any = {"target_tokens": torch.tensor(token_ids[1:])}
        for name, values in split_inputs.items():
            inputs[name] = torch.zeros(len(token_ids) - 1).index_copy_(0, positions, values[index])
        data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(token_ids[:-1]), loss_fn_inputs=inputs))
    return data


def _extract_completion_logprobs(sequences: Sequence[TokenSequence], result: Any) -> list[list[float]]:
    rows = (output["logprobs"].tolist() for output in result.loss_fn_outputs)
    return [
        [row[index - 1] for index in sequence.completion_indices] for sequence, row in zip(sequences, rows, strict=True)
    ]
