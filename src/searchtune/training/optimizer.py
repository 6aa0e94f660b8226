"""AdamW on fp32 master weights, whatever the compute precision: bf16 would round RL's small updates to zero."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.tensor import DTensor, distribute_tensor

from searchtune.training.protocol import ADAM_BETAS, ADAM_EPSILON
from searchtune.utils.errors import RunError

BYTES_PER_TRAINED_PARAMETER = 16  # the fp32 master weight, its gradient and AdamW's two moments
CPU_CHUNK_ELEMENTS = 2**18
STATE_FILE_BYTES = 2**27  # torch makes two in-memory copies of each file that it writes
_MOMENT_NAMES = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, model: nn.Module, dtype: torch.dtype | None, max_grad_norm: float) -> None:
        """The trainable fp32 parameters of `model` become the master weights, and `model` gets copies in `dtype`."""
        self._max_grad_norm = max_grad_norm
        self._low_precision_copies: list[tuple[Tensor, Tensor]] = []
        """Pairs of a model parameter and its master weight."""
        self.weights: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            if dtype in (None, torch.float32):
                self.weights[name] = parameter
                continue
            master_weight = parameter.detach()
            parameter.data = master_weight.to(dtype)
            parameter.register_post_accumulate_grad_hook(partial(_accumulate_master_gradient, master_weight))
            self.weights[name] = master_weight
            self._low_precision_copies.append((parameter, master_weight))
        param_groups = [{"params": list(self.weights.values())}]  # empty for a frozen model
        self._adamw = torch.optim.AdamW(param_groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, weight_decay=0.0, fused=True)

    def allocate_gradients(self) -> None:
        """Call before the forward pass, so that gradients and activations do not interleave and fragment the heap."""
        for weight in self.weights.values():
            _get_or_allocate_gradient(weight)

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. A non-finite gradient is not applied."""
        grad_norm = float(gather_full_tensor(nn.utils.clip_grad_norm_(self.weights.values(), self._max_grad_norm)))
        if grad_norm and isfinite(grad_norm):
            self._adamw.param_groups[0]["lr"] = learning_rate
            self._adamw.step()
            self._update_low_precision_copies()
        self.clear_gradients()
        return grad_norm

    def clear_gradients(self) -> None:
        self._adamw.zero_grad()
        for parameter, _ in self._low_precision_copies:
            parameter.grad = None

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the weights in place, and discard the moments. Under FSDP, only rank 0's `weights` are read."""
        for name, weight in self.weights.items():
            value = weights[name].detach()
            if isinstance(weight, DTensor):
                value = torch.empty_like(value, device=weight.device) if value.is_meta else value
                value = distribute_tensor(value, weight.device_mesh, weight.placements)
            weight.copy_(value)
        self._update_low_precision_copies()
        self._adamw.state.clear()

    def save_state(self, directory: Path) -> None:
        """Every rank writes its shards as safetensors, not as torch's default pickle. Any world size can load them."""
        end_offsets = accumulate(
            len(_MOMENT_NAMES) * weight.numel() * weight.element_size() for weight in self.weights.values()
        )
        file_indices = {
            f"{name}.{state_name}": 1 + end_offset // STATE_FILE_BYTES
            for name, end_offset in zip(self.weights, end_offsets, strict=True)
            for state_name in ("step", *_MOMENT_NAMES)
        }
        writer = HuggingFaceStorageWriter(str(directory), file_indices, save_distributed=True)
        self._transfer_state(partial(state_dict_saver.save, storage_writer=writer), directory)

    def load_state(self, directory: Path) -> None:
        reader = HuggingFaceStorageReader(str(directory))
        self._transfer_state(partial(state_dict_loader.load, storage_reader=reader), directory)

    def _update_low_precision_copies(self) -> None:
        for parameter, master_weight in self._low_precision_copies:
            parameter.data.copy_(master_weight)

    def _transfer_state(self, save_or_load: Callable[..., Any], directory: Path) -> None:
        for weight in self.weights.values():
            if not self._adamw.state[weight]:  # AdamW initializes its state lazily, at the first step
                moments = {name: torch.zeros_like(weight) for name in _MOMENT_NAMES}
                self._adamw.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        state = {name: self._adamw.state[weight] for name, weight in self.weights.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                save_or_load(state, no_dist=not distributed.is_initialized())
        except CheckpointException as error:  # derives from BaseException, so `except Exception` would miss it
            cause = next(iter(error.failures.values()))[0]
            raise RunError(f"{directory}: {cause.__context__ or cause}") from None


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _get_or_allocate_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _accumulate_master_gradient(master_weight: Tensor, parameter: Tensor) -> None:
    """Move the gradient of `parameter` to `master_weight`, so that micro-batches are summed in fp32."""
    gradient = parameter.grad
    if gradient is None:
        return
    parameter.grad = None
    # On a CPU, `add_` first copies the addend to fp32, so it gets chunks that fit in the cache.
    chunk_size = CPU_CHUNK_ELEMENTS if master_weight.is_cpu else master_weight.numel()
    master_chunks = _get_or_allocate_gradient(master_weight).view(-1).split(chunk_size)
    for master_chunk, chunk in zip(master_chunks, gradient.reshape(-1).split(chunk_size), strict=True):
        master_chunk.add_(chunk)
