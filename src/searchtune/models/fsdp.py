"""Sharding a model across ranks with FSDP2."""

from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from searchtune.models.device import DeviceContext
from searchtune.utils.errors import InputError


@torch.no_grad()
def shard_model(root: nn.Module, device_context: DeviceContext) -> None:
    """Rank 0 has the weights on its CPU, and other ranks have meta tensors.

    Peak device memory is the rank's shards plus one unsharded layer.
    """
    # A checkpoint can untie weights that its config ties, and ranks with different parameters would deadlock.
    local_names = [name for name, _ in root.named_parameters()]
    payload = [local_names]
    distributed.broadcast_object_list(payload, device=torch.device("cpu"))
    [rank_zero_names] = payload
    if local_names != rank_zero_names:
        mismatched_names = sorted(set(local_names) ^ set(rank_zero_names))
        raise InputError(f"the model's weights do not match its config.json: {mismatched_names[:3]}")
    mesh = init_device_mesh(device_context.device.type, (device_context.world_size,))
    precision = MixedPrecisionPolicy(device_context.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers = [module for module in root.modules() if isinstance(module, GradientCheckpointingLayer)]
    broadcast_modules: set[nn.Module] = set()
    for unit in (*layers, root):
        _broadcast_weights(
            [module for module in unit.modules() if module not in broadcast_modules], device_context.device
        )
        broadcast_modules.update(unit.modules())
        # The root contains the output head, which the trainer calls after the forward pass.
        sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=unit is not root)
        # Loss weights are already normalized over the global batch, so gradients are summed across ranks.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _broadcast_weights(modules: list[nn.Module], device: torch.device) -> None:
    received: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
    for module in modules:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in received:
                device_tensor = (
                    torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                    if tensor.is_meta
                    else tensor.to(device).contiguous()
                )
                distributed.broadcast(device_tensor, src=0)
                received[tensor] = (
                    nn.Parameter(device_tensor, tensor.requires_grad)
                    if isinstance(tensor, nn.Parameter)
                    else device_tensor
                )
            setattr(module, name, received[tensor])
