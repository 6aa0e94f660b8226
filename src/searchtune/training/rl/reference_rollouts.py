"""Rollouts of a frozen model, the baseline of the length penalty and the preference score.
They are generated before training and stored on disk, so that RL never loads a second policy for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any

from searchtune.agent.loop import Agent
from searchtune.inference.policy import open_policy
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.config import ModelConfig
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.turns import get_generated_turns, get_visible_text
from searchtune.settings.training import RlSettings
from searchtune.training.rl.distillation import get_reward_weight
from searchtune.training.rl.environment import Environment
from searchtune.training.rl.reference_sources import REFERENCES_FILE
from searchtune.training.rl.success_rates import OutcomeCounts
from searchtune.training.rl.task_sampler import RolloutPrompt, TaskSampler, get_task_key
from searchtune.types import Grade, Row, StopReason, Task, Trajectory
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import RunError
from searchtune.utils.files import append_rows, read_log, recover_rows, write_rows
from searchtune.utils.logging import logger, track_progress
from searchtune.utils.seeds import create_rng
from searchtune.utils.stats import compute_mean

MAX_ATTEMPTS = 3
MAX_BATCH_SIZE = 256
MAX_CONSECUTIVE_FAILURES = 16

type _ReferenceKey = tuple[str, int | None]


@dataclass(frozen=True)
class ReferenceAgent:
    agent: Agent
    policy_renderer: ChatRenderer | None
    """The trained policy's renderer, if its tokenizer or tool-call format differs from the reference model's."""
    grading: GradingPipeline | None = None
    """Set if the grades are needed, to rank the candidates."""

    def count_tokens(self, rollout: Trajectory) -> int:
        """Return the length of `rollout` in the trained policy's tokens."""
        if self.policy_renderer is None:
            return rollout.length
        messages = [rollout.task.messages[-1], *get_generated_turns(rollout.messages)]
        return sum(len(tokens.completion_indices) for tokens in self.policy_renderer.encode_episodes(messages, []))


class ReferenceRollouts:
    def __init__(self, output_directory: Path, settings: RlSettings) -> None:
        self._path = output_directory / REFERENCES_FILE
        self._settings = settings
        self._rows = {(row["task_id"], row.get("budget")): row for row in recover_rows(self._path)}
        self._consecutive_failure_count = 0

    def get_mean_length(self, task: Task, budget: int, rollout_index: int) -> float | None:
        """Return None if no reference finished; the length penalty is then 0."""
        return compute_mean(self._get_finished_values((task, budget), rollout_index, "lengths"))

    def get_responses(self, task: Task, budget: int, rollout_index: int) -> list[str]:
        return self._get_finished_values((task, budget), rollout_index, "responses")

    def get_outcome_counts(self, prompt: RolloutPrompt) -> OutcomeCounts:
        grades = self._rows.get(self._get_key(prompt), {}).get("grades", [])
        return grades.count(Grade.CORRECT), len(grades) - grades.count(Grade.UNGRADED)

    def find_incomplete_batches(self, batches: Sequence[Sequence[RolloutPrompt]]) -> list[tuple[RolloutPrompt, ...]]:
        """A partly saved batch is regenerated in full, since rounding depends on the batch."""
        return [
            batch
            for batch in self._split_batches(batches)
            if any(self._get_key(prompt) not in self._rows for prompt in batch)
        ]

    def generate_batches(self, batches: Sequence[Sequence[RolloutPrompt]], reference_agent: ReferenceAgent) -> None:
        """Generate references for `batches`, and save the new rows after every batch."""
        prompts = list(chain(*batches))
        concurrency = self._settings.runtime.get_concurrency(reference_agent.agent.sampler)
        with track_progress("references", len(prompts)) as advance:

            async def generate_row(prompt: RolloutPrompt) -> tuple[Row, bool]:
                result = await self._generate_row(reference_agent, prompt)
                advance()
                return result

            for batch in batches:
                new_rows = []
                for prompt, (row, has_failed) in zip(
                    batch, map_concurrently(generate_row, batch, concurrency), strict=True
                ):
                    key = self._get_key(prompt)
                    if key not in self._rows:
                        self._rows[key] = row
                        if not has_failed:  # a failed row is not saved, so the next run retries it
                            new_rows.append(row)
                append_rows(self._path, new_rows)
        if unfinished_count := sum(self.get_mean_length(task, budget, 0) is None for task, budget in prompts):
            logger.warning(f"{unfinished_count} of {len(prompts)} tasks have no finished reference rollout")

    def _get_key(self, prompt: RolloutPrompt) -> _ReferenceKey:
        """The key's budget is None unless it is smaller than `agent.budget`."""
        task, budget = prompt
        return get_task_key(task), budget if task.may_call and budget < self._settings.agent.budget else None

    def _get_finished_values(self, prompt: RolloutPrompt, rollout_index: int, field: str) -> list[Any]:
        values = self._rows.get(self._get_key(prompt), {}).get(field, [])
        count = self._settings.references
        start = rollout_index * count if self._settings.own_references else 0
        return [value for value in values[start : start + count] if value is not None]

    def _split_batches(self, batches: Sequence[Sequence[RolloutPrompt]]) -> Iterator[tuple[RolloutPrompt, ...]]:
        """Remove duplicate prompts, and limit the batches to `MAX_BATCH_SIZE`."""
        seen_keys: set[_ReferenceKey] = set()
        for batch in batches:
            new_prompts = {key: prompt for prompt in batch if (key := self._get_key(prompt)) not in seen_keys}
            seen_keys.update(new_prompts)
            yield from batched(new_prompts.values(), MAX_BATCH_SIZE)

    async def _generate_row(self, reference_agent: ReferenceAgent, prompt: RolloutPrompt) -> tuple[Row, bool]:
        """Return the row, and whether a search outage affected one of its references."""
        settings = self._settings
        task, budget = prompt
        has_failed = False
        has_searched = False
        row: Row = {"task_id": get_task_key(task), "budget": self._get_key(prompt)[1], "lengths": [], "responses": []}
        for index in range(settings.references * (settings.group_size if settings.own_references else 1)):
            failure_count = 0
            for attempt in range(MAX_ATTEMPTS):
                rng = create_rng(settings.seed, "reference", task.id, index, attempt)
                rollout = await reference_agent.agent.run(task, rng, budget)
                failure_count += rollout.failures
                is_finished = rollout.stop_reason is StopReason.ANSWERED and not rollout.failures
                if reference_agent.grading:
                    row.setdefault("grades", []).append((await reference_agent.grading.grade_trajectory(rollout)).grade)
                if is_finished:
                    break
            # During an outage, only rollouts without a search finish, so finishing alone does not show recovery.
            if is_finished and rollout.calls > rollout.invalid_calls:
                has_searched = True
            elif failure_count:
                has_failed = True
            row["lengths"].append(reference_agent.count_tokens(rollout) if is_finished else None)
            row["responses"].append(get_visible_text(rollout) if is_finished else None)
        if has_searched:
            self._consecutive_failure_count = 0
        elif has_failed:
            self._consecutive_failure_count += 1
        if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"searches failed in the references of {MAX_CONSECUTIVE_FAILURES} tasks in a row; "
                "check the search backend, and run the same command to resume"
            )
        return row, has_failed


def prepare_reference_rollouts(
    initial_model: ModelDirectory,
    environment: Environment,
    output_directory: Path,
    settings: RlSettings,
    source_file: Path | None = None,
) -> ReferenceRollouts:
    """Generate the missing references. `source_file` has another run's references for the same inputs."""
    if not (settings.reward.needs_reference_lengths or settings.preference_model):
        return ReferenceRollouts(output_directory, settings)
    if source_file:
        write_rows(output_directory / REFERENCES_FILE, read_log(source_file))
    references = ReferenceRollouts(output_directory, settings)
    task_sampler = TaskSampler(environment.tasks, settings, environment.guardrails)
    batches = [
        [
            (task, budget)
            for task, budget in task_sampler.list_possible_prompts(step)
            if get_reward_weight(task, settings.distill)
        ]
        for step in range(1, settings.steps + 1)
    ]
    # Rounding depends on the batch, so one batch per step gives an extended run the references of an uninterrupted one.
    # An accelerator is not bitwise reproducible anyway, and needs large batches.
    runtime = settings.runtime
    is_on_cpu = (
        runtime.learner == "local" and not runtime.vllm and DeviceContext.from_settings(runtime).device.type == "cpu"
    )
    if incomplete_batches := references.find_incomplete_batches(batches if is_on_cpu else [list(chain(*batches))]):
        reference_agent = _load_reference_agent(initial_model, environment, output_directory, settings)
        references.generate_batches(incomplete_batches, reference_agent)
    return references


def _load_reference_agent(
    initial_model: ModelDirectory, environment: Environment, output_directory: Path, settings: RlSettings
) -> ReferenceAgent:
    model_directory = initial_model
    runtime = settings.runtime
    if settings.reference_model:
        model_directory = ModelDirectory.find(settings.reference_model, runtime.needs_weights)
        runtime = runtime.model_copy(update={"vllm": []})  # a vLLM server cannot load another architecture
    account = BillingAccount.from_settings(settings.grading, output_directory)
    policy = open_policy(model_directory, settings.agent, runtime, settings.temperature, account)
    agent = Agent(policy, environment.tools, settings.agent)
    grading = environment.grading if settings.candidates > 1 else None
    if settings.reference_model:
        policy_renderer = ModelConfig(initial_model, settings.agent).chat
        if not _has_same_encoding(policy_renderer, policy.chat):
            return ReferenceAgent(agent, policy_renderer, grading)
    return ReferenceAgent(agent, None, grading)


def _has_same_encoding(first: ChatRenderer, second: ChatRenderer) -> bool:
    return (
        first.tool_call_format == second.tool_call_format
        and first.tokenizer.backend_tokenizer.to_str() == second.tokenizer.backend_tokenizer.to_str()
    )
