"""The tensors that outlive a pass: keys and values, and recurrent states."""

import torch
from torch import Tensor

from searchtune.models.config import STATE_ROWS_PER_SEQUENCE, ModelConfig
from searchtune.models.device import DeviceContext

MAX_STATES_PER_SEQUENCE = 8
MAX_SLOTS = 2**22  # the prefix cache takes about 150 bytes of host memory for each


class KVCache:
    """Allocated in full by `wake_up`, and freed by `sleep` so that training can use the memory.

    Kernels find a pool through `addresses`, which never moves, so CUDA graphs outlive both calls.
    """

    def __init__(self, model_config: ModelConfig, device_context: DeviceContext, max_sequences: int) -> None:
        self._model_config, self._device_context, self._max_sequences = model_config, device_context, max_sequences
        self.slot_count = self.state_count = 0
        self.pools: list[tuple[Tensor, ...]] = []
        """For each layer: keys and values [slots, 2, kv_heads, head_dim]; or convolution inputs and states by row."""
        self._token_pools: dict[object, Tensor] = {}
        self.addresses = torch.zeros(model_config.hf_text_config.num_hidden_layers, 2, 2, dtype=torch.int64).to(
            device_context.device
        )
        """[layers, pools, 2]. The last dimension aligns each address to 16 bytes, as Triton specializes on that."""

    def wake_up(self) -> None:
        model_config, device_context = self._model_config, self._device_context
        budget, recurrent_layers = device_context.get_cache_budget(), model_config.recurrent_layers
        if recurrent_layers:
            convolution_shape, state_shape = model_config.state_shapes
            state_bytes = model_config.count_state_bytes(device_context.dtype.itemsize)
            state_count = min(budget * 2 // 3 // state_bytes, MAX_STATES_PER_SEQUENCE * self._max_sequences)
            self.state_count = max(STATE_ROWS_PER_SEQUENCE, state_count)
            budget -= self.state_count * state_bytes
        # One full context always fits, so that a memory setting cannot change a result.
        slot_count = budget // max(1, model_config.count_slot_bytes(device_context.dtype.itemsize))
        context_tokens = model_config.context_tokens
        self.slot_count = max(context_tokens, min(slot_count, self._max_sequences * context_tokens, MAX_SLOTS))
        self.pools = []
        for layer in range(len(self.addresses)):
            if layer in recurrent_layers:
                tails = self._allocate_states(convolution_shape, device_context.dtype)
                self.pools.append((tails, self._allocate_states(state_shape, torch.float32)))
            elif layer in model_config.kv_source_layers:
                self.pools.append(self.pools[model_config.kv_source_layers[layer]])
            else:
                shape = self.slot_count + 1, *model_config.attention_layouts[layer].slot_shape
                self.pools.append((torch.empty(shape, dtype=device_context.dtype, device=device_context.device),))
        self.addresses[:, :, 0] = torch.tensor([[pools[0].data_ptr(), pools[-1].data_ptr()] for pools in self.pools])

    def sleep(self) -> None:
        self.pools, self._token_pools = [], {}

    def store_token_values(self, owner: object, slots: Tensor, values: Tensor) -> Tensor:
        """Write `values` [tokens, width] to the pool of `owner`, which is allocated on first use, and return it."""
        if owner not in self._token_pools:
            self._token_pools[owner] = values.new_empty(self.slot_count + 1, values.shape[1])
        return self._token_pools[owner].index_copy_(0, slots, values)

    def _allocate_states(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        pool = torch.empty(self.state_count + 1, *shape, dtype=dtype, device=self._device_context.device)
        pool[0] = 0
        return pool
