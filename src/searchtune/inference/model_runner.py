"""Model runners, which compute the scheduler's batches."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from searchtune.inference.batch import Batch
from searchtune.inference.decoder import Decoder
from searchtune.inference.kv_cache import KVCache
from searchtune.inference.sampler import sample_tokens
from searchtune.inference.torch_backend import TorchBackend
from searchtune.inference.transformers_decoder import TransformersDecoder
from searchtune.models.attention import Indices
from searchtune.models.causal_lm import CausalLM
from searchtune.models.families import FUSED_MODEL_TYPES

# Requests beyond these limits are queued.
MAX_PAGED_SEQUENCES = 1024
MAX_SEQUENTIAL_SEQUENCES = 8


class ModelRunner(Protocol):
    max_sequences: int
    token_budget: int
    """The most tokens in a pass, besides one for each decoding request."""
    is_asynchronous: bool
    """`execute_model` returns before the device has finished."""

    def wake_up(self) -> tuple[int, int]:
        """Load the current weights and allocate the cache. Return its numbers of slots and of recurrent states."""

    def sleep(self) -> None: ...

    def execute_model(self, batch: Batch) -> Tensor:
        """Return [at least samples, 2]: each sample's token id and log-probability."""


class PagedRunner:
    is_asynchronous = False

    def __init__(self, causal_lm: CausalLM, max_sequences: int, record_routes: bool) -> None:
        self._causal_lm = causal_lm
        self.max_sequences = min(max_sequences, MAX_PAGED_SEQUENCES)
        self.token_budget = causal_lm.device_context.prefill_tokens
        self.cache = KVCache(causal_lm.model_config, causal_lm.device_context, self.max_sequences)
        is_fused = causal_lm.config.model_type in FUSED_MODEL_TYPES and causal_lm.config.hidden_act == "silu"
        self.decoder = (
            Decoder(causal_lm.model, causal_lm.vocabulary_size, record_routes)
            if is_fused
            else TransformersDecoder(causal_lm)
        )
        self._routes: Tensor | None = None

    def wake_up(self) -> tuple[int, int]:
        self.decoder.wake_up()
        self.cache.wake_up()
        return self.cache.slot_count, self.cache.state_count

    def sleep(self) -> None:
        self.decoder.sleep()
        self.cache.sleep()
        self._routes = None

    def execute_model(self, batch: Batch) -> Tensor:
        token_ids, positions, slots, _ = self._causal_lm.to_tensor(batch.tokens)
        logits, routes = self.decoder(token_ids, positions, TorchBackend(self._causal_lm, self.cache, batch))
        if routes is not None:
            self._store_routes(slots, routes)
        return sample_tokens(logits, batch)

    def get_routes(self, slots: Indices) -> Any:
        """The experts selected for the tokens in `slots`, as [tokens, layers, experts]."""
        return None if self._routes is None else self._routes[self._causal_lm.to_tensor(slots)].cpu().numpy()

    def _store_routes(self, slots: Tensor, routes: Tensor) -> None:
        if self._routes is None:
            self._routes = routes.new_empty(self.cache.slot_count + 1, *routes.shape[1:])
        self._routes[slots] = routes


class SequentialRunner:
    """Runs one request at a time with transformers' cache. It is slow, but supports every layer type."""

    is_asynchronous = False

    def __init__(self, causal_lm: CausalLM, max_sequences: int) -> None:
        self._causal_lm = causal_lm
        self.max_sequences = min(max_sequences, MAX_SEQUENTIAL_SEQUENCES)
        self.token_budget = self.max_sequences * causal_lm.context_tokens  # some rotary embeddings depend on chunking
        self._caches: dict[int, Any] = {}

    def wake_up(self) -> tuple[int, int]:
        return self.token_budget, 0

    def sleep(self) -> None:
        self._caches.clear()

    def execute_model(self, batch: Batch) -> Tensor:
        token_ids, positions, _, rows = batch.tokens
        states = []
        for row in rows[: batch.logit_count].tolist():
            indices = np.roll(np.flatnonzero(rows == row), -1)  # the token that needs logits is the last
            if positions[indices[0]] == 0:
                self._caches[row] = DynamicCache(config=self._causal_lm.config)
            states.append(self._causal_lm.compute_hidden_states(token_ids[indices], self._caches[row])[-1])
        return sample_tokens(self._causal_lm.compute_logits(torch.stack(states)), batch)
