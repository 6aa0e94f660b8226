"""Rollout collection: on-policy, or asynchronously up to `max_staleness` steps ahead of training."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from searchtune.agent.loop import Agent
from searchtune.inference.policy import TokenPolicy
from searchtune.settings.training import RlSettings
from searchtune.training.protocol import Trainer
from searchtune.training.rl.environment import Environment
from searchtune.training.rl.probes import GradedRollout, has_signal
from searchtune.training.rl.task_sampler import RolloutPrompt, Slot
from searchtune.training.rl.weight_sync import WeightSync, create_weight_sync
from searchtune.types import Completion, Sampler, SampleRequest
from searchtune.utils.concurrency import EventLoopThread, open_persistent_loop, run_coroutine
from searchtune.utils.seeds import create_rng

CHUNK_TOKENS = 256
IDLE_SECONDS = 1.0  # longer than most searches
BUSY_FRACTION = 1 / 8  # of a step's rollouts
_STARTUP_LOOP_ITERATIONS = 16  # enough for a newly scheduled episode to send its first request


@dataclass(frozen=True)
class SampledGroup:
    rollouts: list[GradedRollout]
    is_tied: bool = False
    """The group is a probe whose rollouts agreed, so it is not trained on."""


class RolloutCollector:
    """Collects strictly on-policy rollouts. Call `sync_weights` before every `collect_rollouts`."""

    def __init__(
        self, weight_sync: WeightSync, trainer: Trainer, environment: Environment, settings: RlSettings
    ) -> None:
        self._weight_sync = weight_sync
        self._sampler = weight_sync.sampler
        self._trainer = trainer
        self._environment = environment
        self._settings = settings
        self._synced_update_count: int | None = None

    def sync_weights(self, completed_steps: int) -> None:
        """Wake up the sampler, and load the trainer's weights into it if they have changed."""
        self._weight_sync.wake_up()
        if self._has_stale_weights():
            self._weight_sync.update_weights()
            self._synced_update_count = self._trainer.update_count

    def collect_rollouts(self, step: int, slots_by_step: Mapping[int, Sequence[Slot]]) -> list[SampledGroup]:
        """Return one group per slot of `step`, followed by the probes that they replaced. Releases the device."""
        groups = run_coroutine(self._generate_groups(step, slots_by_step[step], self._create_semaphore()))
        self.release_device()
        return groups

    def release_device(self) -> None:
        """Free the sampler's memory for training, until the next `sync_weights`."""
        self._weight_sync.sleep()

    def build_agent(self, temperature: float, record_routes: bool = False) -> Agent:
        renderer = self._trainer.model_config.chat
        policy = TokenPolicy(renderer, self._sampler, temperature, self._settings.agent.max_tokens, record_routes)
        return Agent(policy, self._environment.tools, self._settings.agent)

    def _has_stale_weights(self) -> bool:
        return self._synced_update_count != self._trainer.update_count

    def _create_semaphore(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self._settings.runtime.get_concurrency(self._weight_sync.sampler))

    async def _generate_groups(
        self, step: int, slots: Sequence[Slot], semaphore: asyncio.Semaphore
    ) -> list[SampledGroup]:
        settings = self._settings
        agent = self.build_agent(settings.temperature, settings.loss.replay_routing)
        probe_size = settings.probe_size or settings.group_size

        async def generate_rollout(prompt: RolloutPrompt, group_index: int, rollout_index: int) -> GradedRollout:
            task, budget = prompt
            async with semaphore:  # released before grading, so that judge requests overlap with sampling
                rollout = await agent.run(task, create_rng(settings.seed, step, group_index, rollout_index), budget)
            return rollout, await self._environment.grading.grade_trajectory(rollout)

        async def fill_slot(slot_index: int) -> list[SampledGroup]:
            groups: list[SampledGroup] = []
            for candidate_index, prompt in enumerate(slots[slot_index]):
                generate = partial(generate_rollout, prompt, slot_index + candidate_index * len(slots))
                rollouts = await asyncio.gather(*map(generate, range(probe_size)))
                if not settings.probes_groups or has_signal(rollouts, settings):
                    rollouts += await asyncio.gather(*map(generate, range(probe_size, settings.group_size)))
                    return [*groups, SampledGroup(rollouts)]
                groups.append(SampledGroup(rollouts, is_tied=True))
            return groups

        groups_by_slot = await asyncio.gather(*map(fill_slot, range(len(slots))))
        return [groups[-1] for groups in groups_by_slot] + [group for groups in groups_by_slot for group in groups[:-1]]


class AsyncRolloutCollector(RolloutCollector):
    """Starts a step's rollouts `max_staleness` steps early, so that a slow rollout does not block training.

    Every step still trains on exactly the rollouts of its tasks, and none is dropped for being slow. So staleness is
    bounded by construction, and a checkpoint needs no state of the rollouts in flight.
    """

    def __init__(
        self,
        weight_sync: WeightSync,
        trainer: Trainer,
        environment: Environment,
        settings: RlSettings,
        event_loop: EventLoopThread,
    ) -> None:
        super().__init__(weight_sync, trainer, environment, settings)
        self._pausable_sampler = PausableSampler(weight_sync.sampler, trainer.model_config.chat.stop_ids)
        self._sampler = self._pausable_sampler
        self._event_loop = event_loop
        self._semaphore = self._create_semaphore()
        self._futures_by_step: dict[int, Future[list[SampledGroup]]] = {}

    def sync_weights(self, completed_steps: int) -> None:
        if self._has_stale_weights():
            run_coroutine(self._pausable_sampler.pause())
        super().sync_weights(completed_steps)
        run_coroutine(self._pausable_sampler.resume(completed_steps))

    def collect_rollouts(self, step: int, slots_by_step: Mapping[int, Sequence[Slot]]) -> list[SampledGroup]:
        futures = self._futures_by_step
        for target_step, slots in slots_by_step.items():
            if target_step not in futures:
                coroutine = self._generate_groups(target_step, slots, self._semaphore)
                futures[target_step] = self._event_loop.submit(coroutine)
        groups = futures.pop(step).result()
        # A weight update invalidates the KV cache, so wait for active requests to avoid a second prefill.
        if self._weight_sync.shares_device and not all(future.done() for future in futures.values()):
            busy_threshold = BUSY_FRACTION * self._settings.prompts * self._settings.group_size
            run_coroutine(self._pausable_sampler.wait_until_idle(busy_threshold))
        self.release_device()
        return groups

    def release_device(self) -> None:
        """A sampler on another device continues to generate during training."""
        if self._weight_sync.shares_device:
            run_coroutine(self._pausable_sampler.pause())
            super().release_device()


class PausableSampler:
    """Adds partial rollouts to any sampler: it samples in chunks, between which the weights may be updated."""

    def __init__(self, sampler: Sampler, stop_ids: frozenset[int]) -> None:
        self.context_tokens = sampler.context_tokens
        self._sampler = sampler
        self._stop_ids = stop_ids
        self._condition = asyncio.Condition()
        self._policy_version: int | None = None
        """None while paused."""
        self._active_request_count = 0

    async def resume(self, policy_version: int) -> None:
        async with self._condition:
            self._policy_version = policy_version
            self._condition.notify_all()

    async def wait_until_idle(self, busy_threshold: float) -> None:
        """Return once fewer than `busy_threshold` requests have been active for `IDLE_SECONDS`."""
        async with self._condition:
            with suppress(TimeoutError):
                while True:
                    async with asyncio.timeout(IDLE_SECONDS):
                        await self._condition.wait_for(lambda: self._active_request_count >= busy_threshold)
                    await self._condition.wait_for(lambda: self._active_request_count < busy_threshold)

    async def pause(self) -> None:
        """Runnable episodes first sample one chunk, so that their tool calls run during the pause."""
        for _ in range(_STARTUP_LOOP_ITERATIONS):
            await asyncio.sleep(0)
        async with self._condition:
            self._policy_version = None
            await self._condition.wait_for(lambda: not self._active_request_count)

    async def sample(self, request: SampleRequest) -> Completion:
        completion = Completion()
        seed_rng = create_rng(request.seed)
        routes = []
        while len(completion.ids) < request.max_tokens:
            prompt = request.prompt + completion.ids
            max_tokens = min(CHUNK_TOKENS, request.max_tokens - len(completion.ids))
            chunk_request = replace(request, prompt=prompt, max_tokens=max_tokens)
            if completion.ids:
                routes_from = None if request.routes_start_index is None else len(prompt) - 1
                chunk_request = replace(chunk_request, seed=seed_rng.getrandbits(64), routes_start_index=routes_from)
            chunk = await self._sample_chunk(chunk_request)
            completion.ids += chunk.ids
            completion.logprobs += chunk.logprobs
            completion.versions += chunk.versions
            routes.append(chunk.routes)
            if completion.ids and completion.ids[-1] in self._stop_ids:
                break
        return completion if request.routes_start_index is None else replace(completion, routes=np.concatenate(routes))

    async def _sample_chunk(self, request: SampleRequest) -> Completion:
        async with self._condition:
            while (policy_version := self._policy_version) is None:
                await self._condition.wait()
            self._active_request_count += 1
            self._condition.notify_all()
        try:
            chunk = await self._sampler.sample(request)
            return replace(chunk, versions=[policy_version] * len(chunk.ids))
        finally:
            async with self._condition:
                self._active_request_count -= 1
                self._condition.notify_all()


@contextmanager
def open_rollout_collector(
    trainer: Trainer, environment: Environment, output_directory: Path, settings: RlSettings
) -> Iterator[RolloutCollector]:
    probe_prompt = environment.encode_first_prompt(trainer.model_config)
    weight_sync = create_weight_sync(trainer, output_directory, settings, probe_prompt)
    if settings.max_staleness:
        with open_persistent_loop() as event_loop:
            yield AsyncRolloutCollector(weight_sync, trainer, environment, settings, event_loop)
    else:
        yield RolloutCollector(weight_sync, trainer, environment, settings)
    weight_sync.close()
