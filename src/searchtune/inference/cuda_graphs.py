"""The model runner for CUDA: every pass, prefill included, replays the CUDA graph of its bucket."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from searchtune.inference.batch import Batch
from searchtune.inference.model_runner import PagedRunner
from searchtune.inference.triton_backend import (
    Bucket,
    StaticInputs,
    TritonBackend,
    build_attention_configs,
    build_prefill_tiles,
)
from searchtune.kernels.sampling import sample_tokens
from searchtune.models.causal_lm import CausalLM

Outputs = tuple[Tensor, Tensor | None]


class GraphRunner(PagedRunner):
    """A graph is captured when its bucket is first used. Weights are updated in place, so it stays valid."""

    is_asynchronous = True

    def __init__(self, causal_lm: CausalLM, max_sequences: int, record_routes: bool) -> None:
        super().__init__(causal_lm, max_sequences, record_routes)
        self._device = causal_lm.device_context.device
        self._configs = build_attention_configs(
            causal_lm.model_config.attention_layouts, causal_lm.device_context.dtype
        )
        self._tile_queries = max(config.tile_queries for config in self._configs.values())
        self._slot_table = torch.zeros(
            self.max_sequences, causal_lm.context_tokens, dtype=torch.int32, device=self._device
        )
        self.inputs: dict[Bucket, StaticInputs] = {}
        self._replays: dict[Bucket, Callable[[], Outputs]] = {}
        self._capture = GraphCapturer(self._device).capture_graph if self._device.type == "cuda" else lambda run: run

    def execute_model(self, batch: Batch) -> Tensor:
        tiles = build_prefill_tiles(batch, self._tile_queries)
        bucket = Bucket.from_batch(batch, len(tiles), self._tile_queries)
        if bucket not in self.inputs:
            self.inputs[bucket] = StaticInputs(bucket, self._device)
        indices, slots = torch.from_numpy(batch.table_updates).to(self._device, non_blocking=True)
        self._slot_table.view(-1).index_copy_(0, indices, slots.int())
        self.inputs[bucket].load_batch(batch, tiles)
        if bucket not in self._replays:
            self._replays[bucket] = self._capture(partial(self.run_pass, self.inputs[bucket]))
        samples, routes = self._replays[bucket]()
        if routes is not None:
            self._store_routes(self.inputs[bucket].tensors["slots"], routes)
        return samples

    def run_pass(self, inputs: StaticInputs) -> Outputs:
        """The captured region. It may run twice on the same inputs, as it overwrites nothing that it reads."""
        tensors = inputs.tensors
        backend = TritonBackend(inputs, self.cache, self._slot_table, self._configs)
        logits, routes = self.decoder(tensors["token_ids"], tensors["positions"], backend)
        return sample_tokens(logits, tensors["logit_indices"], tensors["temperatures"], tensors["uniforms"]), routes


class GraphCapturer:
    """Its graphs share one memory pool, so a replay overwrites the outputs of the others."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture_graph(self, run: Callable[[], Outputs]) -> Callable[[], Outputs]:
        # Not `torch.cuda.graph`, which empties the allocator's cache at every capture.
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # compiles the kernels, which cannot happen during capture
            gc.disable()  # destroying another graph would invalidate the capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                if was_collecting:
                    gc.enable()
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay_graph() -> Outputs:
            graph.replay()
            return outputs

        return replay_graph
