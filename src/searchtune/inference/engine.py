"""The in-process inference engine. Requests join and leave the batch at every pass."""

import asyncio
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from searchtune.inference.batch import Batch
from searchtune.inference.model_runner import ModelRunner, PagedRunner, SequentialRunner
from searchtune.inference.policy import TokenPolicy
from searchtune.inference.request import Request
from searchtune.inference.scheduler import Scheduler
from searchtune.models.causal_lm import CausalLM
from searchtune.models.compile import can_use_triton
from searchtune.models.families import find_cuda_graph_obstacle
from searchtune.types import Completion, SampleRequest
from searchtune.utils.errors import RunError
from searchtune.utils.logging import logger

_LOOP_ITERATIONS = 8  # between passes: enough for an episode to run a local search and send its next request


class InferenceEngine:
    def __init__(self, causal_lm: CausalLM, record_routes: bool = False) -> None:
        self.context_tokens, self.max_sequences = causal_lm.context_tokens, causal_lm.max_sequences
        self._causal_lm, self._record_routes = causal_lm, record_routes
        self._futures: dict[Request, asyncio.Future[Completion]] = {}
        self._cancelled: list[Request] = []
        self._loop_task: asyncio.Task[None] | None = None
        self._request_arrived = asyncio.Event()
        self._is_awake = False
        causal_lm.register_training_hook(self.sleep)

    @cached_property
    def runner(self) -> ModelRunner:
        """Created at the first request, after an optimizer has set the parameters' dtype."""
        if not self._causal_lm.shares_prefixes:
            return SequentialRunner(self._causal_lm, self.max_sequences)
        if not can_use_triton(self._causal_lm.device_context.device):
            return PagedRunner(self._causal_lm, self.max_sequences, self._record_routes)
        if obstacle := find_cuda_graph_obstacle(self._causal_lm.config):
            logger.warning(f"Sampling without Triton kernels and CUDA graphs: {obstacle}")
            return PagedRunner(self._causal_lm, self.max_sequences, self._record_routes)
        from searchtune.inference.cuda_graphs import GraphRunner

        return GraphRunner(self._causal_lm, self.max_sequences, self._record_routes)

    @cached_property
    def scheduler(self) -> Scheduler:
        runner, causal_lm = self.runner, self._causal_lm
        return Scheduler(
            runner.max_sequences,
            self.context_tokens,
            runner.token_budget,
            causal_lm.chat.stop_ids,
            causal_lm.shares_prefixes,
        )

    def create_policy(self, temperature: float) -> TokenPolicy:
        return TokenPolicy(
            self._causal_lm.chat, self, temperature, self._causal_lm.agent.max_tokens, self._record_routes
        )

    def sleep(self) -> None:
        """Free the cache. The next pass loads the current weights, and prefills unfinished requests again."""
        if self._is_awake:
            self._is_awake = False
            self.runner.sleep()

    async def sample(self, request: SampleRequest) -> Completion:
        if not 0 < len(request.prompt) < self.context_tokens:
            raise ValueError(f"the prompt has {len(request.prompt)} tokens; expected 1 to {self.context_tokens - 1}")
        if self._loop_task is None or self._loop_task.done():
            self._request_arrived = asyncio.Event()
            self._loop_task = asyncio.create_task(self._run_loop())
        scheduled = Request(request)
        self.scheduler.add_request(scheduled)
        self._futures[scheduled] = asyncio.get_running_loop().create_future()
        self._request_arrived.set()
        try:
            return await self._futures[scheduled]
        except asyncio.CancelledError:
            self._cancelled.append(scheduled)
            raise

    async def _run_loop(self) -> None:
        """Runs until the event loop closes, and then frees the cache: no batch depends on an earlier one.

        Passes run on the event loop, not in a thread, so that batches never depend on timing and runs are reproducible.
        """
        try:
            if (device := self._causal_lm.device_context.device).type == "cuda":
                torch.cuda.set_device(device.index or 0)  # per thread, and a server samples in a separate thread
            while await self._request_arrived.wait():
                if not self.runner.is_asynchronous:
                    await _yield_to_episodes()
                self._remove_cancelled()
                if not self._futures:
                    self._request_arrived.clear()
                    continue
                batch, samples = self._start_pass()
                if self.runner.is_asynchronous:  # searching and tokenizing then overlap the pass
                    await _yield_to_episodes()
                self._finish_pass(batch, samples)
        except Exception as error:
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            self._futures.clear()
            self._cancelled.clear()
            vars(self).pop("scheduler", None)
            self.sleep()

    def _remove_cancelled(self) -> None:
        while self._cancelled:
            if self._futures.pop(request := self._cancelled.pop(), None):
                self.scheduler.remove_request(request)

    @torch.no_grad()
    def _start_pass(self) -> tuple[Batch, Tensor]:
        if not self._is_awake:
            self.scheduler.reset_cache(*self.runner.wake_up())
            self._is_awake = True
        batch = self.scheduler.schedule()
        return batch, self.runner.execute_model(batch)

    def _finish_pass(self, batch: Batch, samples: Tensor) -> None:
        token_ids, logprobs = samples.cpu().numpy()[: len(batch.logit_indices)].T  # the pass's only read-back
        if np.isnan(logprobs).any():
            raise RunError("the model's logits are not finite; check the checkpoint and `runtime.precision`")
        for request in self.scheduler.update(batch, token_ids.astype(np.int64), logprobs):
            routes, routes_from = None, request.parameters.routes_start_index
            if routes_from is not None and isinstance(self.runner, PagedRunner):
                routes = self.runner.get_routes(self.scheduler.get_slots(request.row)[routes_from:])
            self.scheduler.remove_request(request)
            if not (future := self._futures.pop(request)).done():
                sampled = slice(request.prompt_length, None)
                future.set_result(
                    Completion(request.token_ids[sampled].tolist(), request.logprobs[sampled].tolist(), routes)
                )


async def _yield_to_episodes() -> None:
    for _ in range(_LOOP_ITERATIONS):
        await asyncio.sleep(0)
