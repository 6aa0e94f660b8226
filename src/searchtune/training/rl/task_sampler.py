"""Samples the tasks of each RL step, and their search budgets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import floor
from pathlib import Path

from searchtune.rewards.evidence import is_guessable
from searchtune.settings.training import RlSettings
from searchtune.training.rl.success_rates import OutcomeCounts, SuccessRates
from searchtune.types import Group, Row, Task
from searchtune.utils.files import append_rows, read_log, write_rows
from searchtune.utils.seeds import create_rng, get_row_index

OUTCOMES_FILE = "outcomes.jsonl"
GUARDRAIL_FIELD = "rl_guardrail"

type RolloutPrompt = tuple[Task, int]
"""A task and its search budget."""
type Slot = list[RolloutPrompt]
"""The candidates for one of a step's groups, in the order in which they are tried."""


@dataclass(frozen=True)
class GuardrailPool:
    questions: Sequence[Task]
    derive_task: Callable[[Task], Task]
    """It may search, so it is called only for the questions that are sampled."""


def get_task_key(task: Task) -> str:
    """A guardrail task has the id of its question, but separate references and outcomes."""
    return f"{task.id} ({task.extra[GUARDRAIL_FIELD]})" if GUARDRAIL_FIELD in task.extra else task.id


class TaskSampler:
    """Interleaves rubric and guardrail tasks at fixed rates, whatever their share of the file. Epochs are per kind.

    A task is settled if its last group was all correct or all incorrect. `skip_settled` only skips tasks that were
    sampled before, so it never brings in a task without reference rollouts.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        settings: RlSettings,
        guardrails: Mapping[str, GuardrailPool] | None = None,
        get_reference_counts: Callable[[RolloutPrompt], OutcomeCounts] = lambda prompt: (0, 0),
    ) -> None:
        self._settings = settings
        self._guardrails = guardrails or {}
        self._get_reference_counts = get_reference_counts
        self._pools: dict[str, Sequence[Task]] = {
            "rubric": [task for task in tasks if task.is_chat],
            **{name: pool.questions for name, pool in self._guardrails.items()},
            "question": [task for task in tasks if not task.is_chat],
        }
        self._shares = self._compute_conditional_shares()
        self._slot_counts = dict.fromkeys(self._pools, 0)
        self._pool_positions = dict.fromkeys(self._pools, 0)
        self._slots_by_step: list[list[Slot]] = []
        self._outcomes_by_step: dict[int, Row] = {}
        self._is_settled: dict[str, bool] = {}
        self._success_rates = SuccessRates()
        self._outcomes_file: Path | None = None

    def sample_tasks(self, step: int) -> dict[int, list[Slot]]:
        """Return the slots of `step` and of the next `max_staleness` steps, whose rollouts start early."""
        last_step = min(step + self._settings.max_staleness, self._settings.steps)
        return {target_step: self.get_slots(target_step) for target_step in range(step, last_step + 1)}

    def get_slots(self, step: int) -> list[Slot]:
        settings = self._settings
        for next_step in range(len(self._slots_by_step) + 1, step + 1):
            # Use only the outcomes known when the step's rollouts started, so that a resumed run samples the same.
            outcomes = self._outcomes_by_step.pop(next_step - 1 - settings.max_staleness, {})
            self._is_settled |= outcomes.get("settled", {})
            self._success_rates.add_counts(outcomes.get("counts", {}))
            self._slots_by_step.append([self._sample_slot(next_step, index) for index in range(settings.prompts)])
        return self._slots_by_step[step - 1]

    def get_prompts(self, step: int) -> list[RolloutPrompt]:
        return [prompt for slot in self.get_slots(step) for prompt in slot]

    def list_possible_prompts(self, step: int) -> list[RolloutPrompt]:
        """Return the prompts that need references. `skip_settled` can move a task to a group of either budget."""
        settings = self._settings
        prompts = self.get_prompts(step)
        if settings.skip_settled and settings.small_budget_share:
            for task, _ in self.get_prompts(step):
                prompts += [(task, settings.agent.budget), (task, self._get_small_budget(task))]
        return prompts

    def load_outcomes(self, output_directory: Path, completed_steps: int) -> None:
        """Load the outcomes up to `completed_steps`, discard the later ones, and enable `record_outcomes`."""
        if self._settings.skip_settled or self._settings.candidates > 1:
            self._outcomes_file = output_directory / OUTCOMES_FILE
            rows = [row for row in read_log(self._outcomes_file) if row["step"] <= completed_steps]
            write_rows(self._outcomes_file, rows)
            self._outcomes_by_step = {row["step"]: row for row in rows}

    def record_outcomes(self, step: int, groups: Sequence[Group]) -> None:
        if not self._outcomes_file:
            return
        row: Row = {"step": step, "settled": {}, "counts": {}}
        for group in groups:
            base_rewards = [score.base for score in group.scores if score.base is not None]
            if len(base_rewards) > 1:
                key = get_task_key(group.rollouts[0].task)
                row["settled"][key] = len(set(base_rewards)) == 1
                row["counts"][key] = (sum(base_rewards), len(base_rewards))
        self._outcomes_by_step[step] = row
        append_rows(self._outcomes_file, [row])

    def _compute_conditional_shares(self) -> dict[str, Fraction]:
        """Return each kind's share of the slots that the kinds before it leave."""
        settings = self._settings
        shares = {"rubric": Fraction(str(settings.rubric_share)) if self._pools["question"] else Fraction(1)}
        remaining_share = Fraction(1)
        for name in self._guardrails:
            share = Fraction(str(settings.guardrail_shares[name]))
            shares[name] = share / remaining_share if share else share
            remaining_share -= share
        return {kind: share for kind, share in shares.items() if self._pools[kind]}

    def _sample_kind(self) -> str:
        for kind, share in self._shares.items():
            self._slot_counts[kind] += 1
            if floor(self._slot_counts[kind] * share) > floor((self._slot_counts[kind] - 1) * share):
                return kind
        return "question"

    def _sample_slot(self, step: int, slot_index: int) -> Slot:
        settings = self._settings
        kind = self._sample_kind()
        is_small = create_rng(settings.seed, step, slot_index, "budget").random() < settings.small_budget_share
        tasks = [self._sample_next_task(kind) for _ in range(settings.candidates)]
        prompts = [(task, self._get_small_budget(task) if is_small else settings.agent.budget) for task in tasks]
        return sorted(prompts, key=self._compute_priority, reverse=True) if len(prompts) > 1 else prompts

    def _compute_priority(self, prompt: RolloutPrompt) -> float:
        task, _ = prompt
        variance = self._success_rates.estimate_variance(get_task_key(task), self._get_reference_counts(prompt))
        return variance * (self._settings.guessable_weight if task.answerable and is_guessable(task) else 1)

    def _get_small_budget(self, task: Task) -> int:
        """The value is fixed per task, so that a task needs references for at most two budgets."""
        budget = self._settings.agent.budget
        return create_rng(self._settings.seed, task.id, "budget").randint(1, budget - 1) if budget > 1 else budget

    def _sample_next_task(self, kind: str) -> Task:
        settings = self._settings
        pool = self._pools[kind]
        if guardrail := self._guardrails.get(kind):
            # Another seed, so that the guardrail tasks are not the questions of the same steps.
            seed = create_rng(settings.seed, kind).getrandbits(32)
            task = guardrail.derive_task(pool[get_row_index(seed, self._pool_positions[kind], len(pool))])
            self._pool_positions[kind] += 1
            return replace(task, extra=task.extra | {GUARDRAIL_FIELD: kind})
        while True:
            task = pool[get_row_index(settings.seed, self._pool_positions[kind], len(pool))]
            self._pool_positions[kind] += 1
            if not self._is_settled.get(task.id):
                return task
            rng = create_rng(settings.seed, "skip", kind == "rubric", self._pool_positions[kind])
            if rng.random() >= settings.skip_settled:
                return task
