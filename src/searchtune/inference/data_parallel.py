"""Data-parallel sampling under torchrun: every rank runs the inference engine on its own unsharded copy of the model.

Episodes stay on rank 0, with their searches, judges and spending. Only sampling requests go to the other ranks.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count

import torch

from searchtune.inference.engine import InferenceEngine
from searchtune.models.causal_lm import CausalLM
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Completion, SampleRequest
from searchtune.utils.concurrency import EventLoopThread
from searchtune.utils.distributed import get_rank, get_world_size
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.logging import logger
from searchtune.utils.rpc import DistributedObject, run_on_all_ranks

POLL_SECONDS = 0.02
VLLM_ADVICE = "sample on vLLM servers with --tensor-parallel-size, and list them in `runtime.vllm`; see docs/gpus.md"

type _Messages = dict[int, SampleRequest | None]
"""New requests by id. None cancels a request."""


class EngineReplica(DistributedObject):
    """One rank's model and engine. Except on rank 0, the engine runs in a thread, so that an RPC waits for no pass."""

    def __init__(self, model_name: str, agent: AgentSettings, runtime: RuntimeSettings, record_routes: bool) -> None:
        try:
            self.causal_lm = CausalLM(ModelDirectory.find(model_name), agent, DeviceContext.from_settings(runtime))
        except torch.OutOfMemoryError:
            raise InputError(f"{model_name}: does not fit on the GPU of rank {get_rank()}; {VLLM_ADVICE}") from None
        self.engine = InferenceEngine(self.causal_lm, record_routes)
        self._exit_stack = ExitStack()
        self._event_loop: EventLoopThread | None = None
        self._futures: dict[int, Future[Completion]] = {}

    def exchange_requests(self, messages: _Messages) -> dict[int, Completion | RunError]:
        """Start or cancel requests, and return the results of those that have finished since the last call."""
        for request_id, request in messages.items():
            if request:
                self._event_loop = self._event_loop or self._exit_stack.enter_context(EventLoopThread())
                self._futures[request_id] = self._event_loop.submit(self.engine.sample(request))
            elif future := self._futures.pop(request_id, None):
                future.cancel()
        finished_ids = [request_id for request_id, future in self._futures.items() if future.done()]
        return {request_id: _get_result(self._futures.pop(request_id)) for request_id in finished_ids}

    def close(self) -> None:
        """Stop the thread, which cancels its requests and frees the KV cache. The next request starts another."""
        self._exit_stack.close()
        self._event_loop = None
        self._futures.clear()


class DataParallelSampler:
    """Batches depend on timing, so logprobs are reproducible only up to rounding."""

    def __init__(
        self,
        model_directory: ModelDirectory,
        agent: AgentSettings,
        runtime: RuntimeSettings,
        record_routes: bool = False,
    ) -> None:
        logger.info(f"Sampling on {get_world_size()} ranks")
        self.replica = EngineReplica.create_on_all_ranks(model_directory.name, agent, runtime, record_routes)
        self.context_tokens = self.replica.engine.context_tokens
        self.max_sequences = self.replica.engine.max_sequences * get_world_size()
        self._ranks_by_episode_key: dict[int, int] = {}
        self._active_request_counts: Counter[int] = Counter()
        self._request_ids = count()
        self._futures: dict[int, asyncio.Future[Completion]] = {}
        self._outboxes = _create_outboxes()
        self._rpc_executor = ThreadPoolExecutor(max_workers=1)  # keeps RPCs in order, and off the event loop
        self._poll_task: asyncio.Task[None] | None = None
        self._request_arrived = asyncio.Event()

    async def sample(self, request: SampleRequest) -> Completion:
        """A group goes to the least loaded rank, and stays there because that rank has its prefix cached."""
        if (rank := self._ranks_by_episode_key.get(request.episode_key)) is None:
            ranks = reversed(range(get_world_size()))  # rank 0 loses ties, since it also runs the episodes
            rank = min(ranks, key=self._active_request_counts.__getitem__)
            self._ranks_by_episode_key[request.episode_key] = rank
        self._active_request_counts[rank] += 1
        try:
            return await (self._sample_on_rank(rank, request) if rank else self.replica.engine.sample(request))
        finally:
            self._active_request_counts[rank] -= 1

    def sleep(self) -> None:
        """Free the KV cache of every rank. No request may be active."""
        self.replica.engine.sleep()
        self._stop_workers()

    async def _sample_on_rank(self, rank: int, request: SampleRequest) -> Completion:
        if self._poll_task is None or self._poll_task.done():
            self._request_arrived = asyncio.Event()
            self._poll_task = asyncio.create_task(self._poll_workers())
        request_id = next(self._request_ids)
        self._outboxes[rank][request_id] = replace(request, on_token_ids=None)
        self._futures[request_id] = asyncio.get_running_loop().create_future()
        self._request_arrived.set()
        try:
            return await self._futures[request_id]
        except asyncio.CancelledError:
            self._outboxes[rank][request_id] = None
            raise
        finally:
            del self._futures[request_id]

    async def _poll_workers(self) -> None:
        """Runs until the event loop closes, and then frees the caches, as the engine does."""
        try:
            while await self._request_arrived.wait():
                await asyncio.sleep(POLL_SECONDS)
                outboxes, self._outboxes = self._outboxes, _create_outboxes()
                rpc = self._rpc_executor.submit(run_on_all_ranks, self.replica.exchange_requests, per_rank=outboxes)
                for results in await asyncio.wrap_future(rpc):
                    self._set_results(results.items())
                if all(future.done() for future in self._futures.values()) and not any(self._outboxes):
                    self._request_arrived.clear()
        except Exception as error:
            self._set_results([(request_id, error) for request_id in self._futures])
        finally:
            with suppress(RunError):  # must not replace the error that closed the event loop
                self._stop_workers()

    def _set_results(self, results: Iterable[tuple[int, Completion | Exception]]) -> None:
        for request_id, result in results:
            if (future := self._futures.get(request_id)) and not future.done():
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _stop_workers(self) -> None:
        self._ranks_by_episode_key.clear()
        self._rpc_executor.submit(run_on_all_ranks, self.replica.close).result()


def _create_outboxes() -> list[_Messages]:
    return [{} for _ in range(get_world_size())]


def _get_result(future: Future[Completion]) -> Completion | RunError:
    """An error is returned rather than raised, so that this rank remains available to save a checkpoint."""
    if error := future.exception():
        return RunError(f"sampling failed on rank {get_rank()}: {type(error).__name__}: {error}")
    return future.result()
