"""Linear layers for decoding: projections of the same input run as one matrix product, LoRA included."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from searchtune.models.device import has_native_bf16, has_x86_kernels

ROW_ALIGNMENT = 16
ONEDNN_TYPICAL_ROWS = 32


class FusedLinear:
    """The modules' weights become views of one matrix, so nothing is copied and in-place updates are visible.

    Its last rows hold the adapters' A matrices, so LoRA adds one product of the adapters' rank. The adapters are not
    merged: in bf16, that would round away an update that is small beside its weight.
    """

    def __init__(self, *modules: Any) -> None:
        self._modules, self.sizes = modules, [module.out_features for module in modules]
        self._is_fused = all(map(is_fusable, modules))
        self._packed_weight: Tensor | None = None
        if not self._is_fused:
            return
        bases = [getattr(module, "base_layer", module) for module in modules]
        rank = sum(module.r[name] for module in modules for name in _list_adapters(module))
        self._size = sum(self.sizes)
        extra_rows = rank + -rank % ROW_ALIGNMENT
        self._weight = _concatenate_parameters([base.weight for base in bases], extra_rows)
        has_bias = bases[0].bias is not None
        self._bias = _concatenate_parameters([base.bias for base in bases], extra_rows) if has_bias else None
        self._lora_b = self._weight.new_zeros(self._size, extra_rows) if rank else None

    def wake_up(self) -> None:
        """Load the adapters' current weights."""
        if not self._is_fused:
            return
        if self._lora_b is not None:
            lora_a, start = self._weight[self._size :], 0
            for module, lora_b in zip(self._modules, self._lora_b.split(self.sizes), strict=True):
                for name in _list_adapters(module):
                    ranks = slice(start, start + module.r[name])
                    start = ranks.stop
                    lora_a[ranks] = module.lora_A[name].weight
                    lora_b[:, ranks] = module.lora_B[name].weight * module.scaling[name]
        # Weights that oneDNN has laid out in advance halve the time of decoding on x86.
        weight = self._weight
        if weight.is_cpu and has_x86_kernels() and (weight.dtype == torch.float32 or has_native_bf16(weight.device)):
            self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, ONEDNN_TYPICAL_ROWS)

    def sleep(self) -> None:
        self._packed_weight = None

    def __call__(self, inputs: Tensor) -> Tensor:
        """[tokens, in_features] to [tokens, sum(sizes)]. Rows of the result may not be adjacent in memory."""
        if not self._is_fused:
            return torch.cat([module(inputs) for module in self._modules], dim=-1)
        outputs: Tensor
        if self._packed_weight is None:
            outputs = linear(inputs, self._weight, self._bias)
        else:
            outputs = torch.ops.mkldnn._linear_pointwise.default(
                inputs, self._packed_weight, self._bias, "none", [], ""
            )
        if self._lora_b is None:
            return outputs
        return outputs[:, : self._size].addmm_(outputs[:, self._size :], self._lora_b.T)


def _list_adapters(module: Any) -> list[str]:
    return [name for name in getattr(module, "lora_A", ()) if name in module.active_adapters]


def is_fusable(module: Any) -> bool:
    """False for other kinds of adapter, such as DoRA, which run through peft."""
    if type(module) is nn.Linear:
        return True
    is_lora = hasattr(module, "lora_A") and type(module.base_layer) is nn.Linear
    return is_lora and not module.lora_variant and not any(module.lora_bias.values())


def _concatenate_parameters(parameters: Sequence[Tensor], extra_rows: int) -> Tensor:
    first = parameters[0].data
    if len(parameters) == 1 and not extra_rows:
        return first
    fused = torch.cat([*(parameter.data for parameter in parameters), first.new_zeros(extra_rows, *first.shape[1:])])
    for parameter, view in zip(parameters, fused.split([*map(len, parameters), extra_rows]), strict=False):
        parameter.data = view
    return fused
