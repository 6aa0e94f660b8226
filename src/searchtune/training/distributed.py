"""FSDP training under torchrun: every rank stores a shard of the model, and rank 0 drives them with RPCs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from searchtune.models.causal_lm import CausalLM
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import TrainSettings
from searchtune.training.optimizer import gather_full_tensor
from searchtune.training.protocol import TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.utils.distributed import get_rank, get_world_size
from searchtune.utils.errors import InputError
from searchtune.utils.rpc import DistributedObject, run_on_all_ranks


class ShardedTrainer(LocalTrainer, DistributedObject):
    def __init__(self, model_name: str, settings: TrainSettings, frozen: bool) -> None:
        device_context = replace(
            DeviceContext.from_settings(settings.runtime), rank=get_rank(), world_size=get_world_size()
        )
        if device_context.device.type == "mps":
            raise InputError("torchrun needs CUDA or the CPU; set `runtime.device`")
        model_directory = ModelDirectory.find(model_name, with_weights=get_rank() == 0, allow_preference=True)
        causal_lm = CausalLM(model_directory, settings.agent, device_context, None if frozen else settings)
        super().__init__(causal_lm, settings.max_grad_norm)

    def collective_rpc[T](
        self, method: Callable[..., T], *arguments: Any, per_rank: Sequence[Any] | None = None
    ) -> list[T]:
        return run_on_all_ranks(method, *arguments, per_rank=per_rank)

    def _run_forward(self, temperature: float, micro_batches: list[list[TrainingSample]]) -> list[list[list[float]]]:
        logprobs = super()._run_forward(temperature, micro_batches)
        self.causal_lm.body.reshard()  # FSDP reshards the root module only in a backward pass
        return logprobs

    def _copy_weights_to_cpu(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Every rank joins the all-gathers, but only rank 0 returns the weights."""
        weights = {}
        for name, shard in self.optimizer.weights.items():
            weight = gather_full_tensor(shard.detach().to(dtype))
            if get_rank() == 0:
                weights[name] = weight.cpu()
        return weights
