"""Generates rollouts for data generation, with a disk cache and optional injection of a search failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from searchtune.agent.loop import Agent
from searchtune.search.base import Search
from searchtune.types import Row, SearchResult, StopReason, Task, Trajectory
from searchtune.utils.cache import Cache
from searchtune.utils.errors import ServiceError
from searchtune.utils.logging import logger
from searchtune.utils.seeds import create_rng

FORMAT_VERSION = 1  # of a cached rollout
_CACHED_FIELDS = ("budget", "messages", "stop_reason", "calls", "invalid_calls")


class InjectedOutageError(Exception):
    """A simulated search failure, from which a demonstration must recover."""


@dataclass
class InjectedOutage:
    enabled: bool
    triggered: bool = False


_current_outage: ContextVar[InjectedOutage | None] = ContextVar("current_outage", default=None)
logger.addFilter(lambda record: InjectedOutageError.__name__ not in record.getMessage())


@contextmanager
def schedule_outage(enabled: bool) -> Iterator[InjectedOutage]:
    """If `enabled`, fail the next search of the current rollout. Concurrent rollouts are unaffected."""
    outage = InjectedOutage(enabled)
    token = _current_outage.set(outage)
    try:
        yield outage
    finally:
        _current_outage.reset(token)


@dataclass(frozen=True)
class OutageInjectingSearch:
    """Wraps `backend` so that the first search inside `schedule_outage` fails."""

    backend: Search

    def __post_init__(self) -> None:
        # The `open_page` tool checks for these optional methods, so forward only those that `backend` has.
        vars(self).update(
            {name: getattr(self.backend, name) for name in ("page", "get") if hasattr(self.backend, name)}
        )

    @property
    def name(self) -> str:
        return self.backend.name

    async def search(self, query: str, count: int) -> list[SearchResult]:
        outage = _current_outage.get()
        if outage and outage.enabled and not outage.triggered:
            outage.triggered = True
            raise InjectedOutageError
        return await self.backend.search(query, count)


@dataclass(frozen=True)
class RolloutGenerator:
    name: str
    identity: Any
    """A fingerprint of all inputs to a rollout except the task: weights, settings, search backend and seed."""
    load_agent: Callable[[], Agent]
    cache: Cache
    seed: int

    async def generate_rollout(
        self, task: Task, sample_index: int, budget: int | None = None, inject_outage: bool = False
    ) -> Trajectory:
        """Raises `ServiceError`, and caches nothing, on a model or search failure that was not injected."""

        async def run_agent() -> Row:
            rng = create_rng(self.seed, "play", task.id, sample_index)
            with schedule_outage(inject_outage) as outage:
                trajectory = await self._agent.run(task, rng, budget)
            if trajectory.stop_reason is StopReason.MODEL_FAILED:
                raise ServiceError("the model failed")
            if trajectory.failures > int(outage.triggered):
                raise ServiceError("a search failed")
            return {name: getattr(trajectory, name) for name in _CACHED_FIELDS}

        task_key = [task.id, task.messages, task.hidden_ids, task.may_call]
        cache_key = ["episode", FORMAT_VERSION, self.identity, task_key, sample_index, budget, inject_outage]
        fields = await self.cache.get_or_compute(cache_key, run_agent)
        return Trajectory(task, stop_reason=StopReason(fields.pop("stop_reason")), **fields)

    @cached_property
    def _agent(self) -> Agent:
        """Loaded on the first cache miss."""
        return self.load_agent()
