"""Generates single-turn and multi-turn SFT conversations from tasks, a fraction of them with guardrail scenarios."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random

from searchtune.data.conversations import FORMAT_VERSION, PAIR_FIELD
from searchtune.data.demonstrations import scenarios
from searchtune.data.demonstrations.scenarios import Scenario, Teacher
from searchtune.data.demonstrations.scripted_teacher import ScriptedTeacher
from searchtune.data.guardrail_tasks import get_gold_passages
from searchtune.data.tasks import get_follow_up_tasks
from searchtune.rewards.graders.turns import get_generated_turns, get_result_ids
from searchtune.search.base import Search
from searchtune.search.index.local_search import Index
from searchtune.settings.demos import DemoSettings
from searchtune.types import Message, Row, Task, Trajectory
from searchtune.utils.funnel import DroppedError
from searchtune.utils.logging import run_with_progress
from searchtune.utils.seeds import create_rng


def generate_demonstrations(
    tasks: Sequence[Task], search: Search, settings: DemoSettings, teacher: Teacher | None = None
) -> tuple[list[Row], list[Row]]:
    """Return the conversations, and a log row per dropped task. The default, scripted `teacher` needs an index."""
    if not teacher:
        assert isinstance(search, Index)
        teacher = ScriptedTeacher(search, settings)
    builder = _DemonstrationBuilder(teacher, search, settings)
    groups = _group_tasks(tasks, settings)
    demos = run_with_progress("demos", builder.build_demonstration, groups, settings.runtime.get_concurrency())
    rows = [row for demo in demos if demo.task_ids for row in demo.to_rows(teacher.name, search.name, settings)]
    return rows, [dropped_task for demo in demos for dropped_task in demo.dropped_tasks]


@dataclass
class _Demonstration:
    messages: list[Message] = field(default_factory=list)
    budget: int = 0
    task_ids: list[str] = field(default_factory=list)
    scenario_names: list[str] = field(default_factory=list)
    dropped_tasks: list[Row] = field(default_factory=list)
    counterpart: Trajectory | None = None
    """With `paired`, the ordinary demonstration that a guardrail scenario was derived from."""

    def prepend_history(self, task: Task) -> Task:
        """The history excludes the system prompt, which the agent loop adds."""
        return replace(task, messages=[*self.messages[1:], *task.messages])

    def to_rows(self, teacher_name: str, search_name: str, settings: DemoSettings) -> list[Row]:
        origin = {"command": "data demos", "teacher": teacher_name, "search": search_name, "task_ids": self.task_ids}
        row = {
            "id": self.task_ids[0],
            "messages": self.messages,
            "format_version": FORMAT_VERSION,
            "budget": self.budget,
            "agent": settings.agent.dump_explicit(),
            "lessons": self.scenario_names,
            "origin": origin,
        }
        if not self.counterpart:
            return [row]
        row[PAIR_FIELD] = row["id"]
        return [
            row | {"messages": self.counterpart.messages, "budget": self.counterpart.budget, "lessons": ["answer"]},
            row,
        ]


@dataclass(frozen=True)
class _DemonstrationBuilder:
    teacher: Teacher
    search: Search
    settings: DemoSettings

    async def build_demonstration(self, tasks: list[Task]) -> _Demonstration:
        """Demonstrate `tasks` as consecutive turns. A dropped task is skipped and adds no messages."""
        demo = _Demonstration()
        for task in tasks:
            try:
                scenario_name, trajectory, counterpart = await self._demonstrate_task(
                    demo.prepend_history(task), len(tasks) == 1
                )
                trajectory = await self._append_follow_ups(task, trajectory)
            except DroppedError as error:
                fields = {"id": task.id, "question": task.question, "teacher": self.teacher.name, "rule": str(error)}
                demo.dropped_tasks.append(fields | error.details)
            else:
                demo.messages = trajectory.messages
                demo.budget = trajectory.budget
                demo.counterpart = counterpart if self.settings.paired and len(tasks) == 1 else None
                demo.task_ids.append(task.id)
                demo.scenario_names.append(scenario_name)
        return demo

    async def _demonstrate_task(self, task: Task, is_only_task: bool) -> tuple[str, Trajectory, Trajectory | None]:
        """Return the scenario's name, its trajectory and, for a guardrail scenario, the base scenario's.

        The base scenario is solved first, so that `shares` holds in the output and a failed variant loses no task."""
        settings = self.settings
        base = scenarios.build_base_scenario(task, settings.agent.budget)
        solution = await self._run_teacher(base)
        if settings.guardrails and base.name == "answer" and not task.rubrics:
            rng = create_rng(settings.seed, "lesson", task.id)
            with suppress(DroppedError):
                if variant := await self._sample_variant(base, solution, rng, is_only_task):
                    return variant.name, await self._run_teacher(variant), solution
        rng = create_rng(settings.seed, "demo", task.id)
        min_budget = max(1, solution.calls)
        if is_only_task and min_budget < solution.budget and rng.random() < settings.small_budget_share:
            budget = rng.randrange(min_budget, solution.budget)
            with suppress(DroppedError):
                return base.name, await self._run_teacher(replace(base, budget=budget)), None
        return base.name, solution, None

    async def _sample_variant(
        self, base: Scenario, solution: Trajectory, rng: Random, is_only_task: bool
    ) -> Scenario | None:
        """Sample a guardrail scenario by `settings.shares`. The remaining probability returns None."""
        shares = self.settings.shares.model_dump()
        [name] = rng.choices([*shares, None], [*shares.values(), max(0, 1 - sum(shares.values()))])
        match name:
            case "abstain":
                return await scenarios.hide_evidence(
                    base, solution, get_gold_passages(base.task, self.search), self.search
                )
            case "no_search" if is_only_task:
                return scenarios.disable_search(base)
            case "given":
                return scenarios.prepend_evidence(base, get_gold_passages(base.task, self.search))
            case "failure":
                return scenarios.add_outage(base, solution)
            case "format":
                return scenarios.request_format(base, solution, rng)
            case "language":
                language = rng.choice(self.settings.languages)
                question = await self.teacher.translate_question(base.task.question, language)
                return scenarios.change_language(base, question, language)
        return None

    async def _run_teacher(self, scenario: Scenario) -> Trajectory:
        task = scenario.task
        if self._should_cite(scenario):
            scenario = replace(scenario, task=replace(task, rubrics=[*task.rubrics, {"type": "citations"}]))
        trajectory = await self.teacher.demonstrate_scenario(scenario)
        if not task.answerable:
            has_hidden_result = not set(get_result_ids(trajectory.messages)).isdisjoint(task.hidden_ids)
            if has_hidden_result or scenarios.has_answer_in_results(task, trajectory.messages):
                raise DroppedError("abstains, though the results hold the answer")
        return trajectory

    def _should_cite(self, scenario: Scenario) -> bool:
        settings = self.settings
        can_cite = settings.guardrails or settings.style == "prose"
        if not (can_cite and settings.cite and "{rank}" in settings.agent.result_template):
            return False
        return scenario.name in ("failure", "language") or (scenario.name == "answer" and not scenario.task.rubrics)

    async def _append_follow_ups(self, task: Task, trajectory: Trajectory) -> Trajectory:
        """Extend `trajectory` with the task's remaining `turns`, until a teacher reply is rejected."""
        with suppress(DroppedError):
            for follow_up in get_follow_up_tasks(task):
                history = [*trajectory.task.messages, *get_generated_turns(trajectory.messages)]
                next_task = replace(follow_up, messages=[*history, *follow_up.messages])
                trajectory = await self._run_teacher(scenarios.build_base_scenario(next_task, trajectory.budget))
        return trajectory


def _group_tasks(tasks: Sequence[Task], settings: DemoSettings) -> list[list[Task]]:
    """Partition `tasks` into conversations.

    All turns share one system prompt, so only single-message tasks that allow search are merged."""
    groups: list[list[Task]] = []
    open_group: list[Task] = []
    target_size = 0
    for task in tasks:
        rng = create_rng(settings.seed, "turns", task.id)
        can_merge = settings.guardrails and len(task.messages) == 1 and task.may_call and not get_follow_up_tasks(task)
        if can_merge and len(open_group) < target_size:
            open_group.append(task)
            continue
        groups.append([task])
        if can_merge and rng.random() < settings.multi_turn_share:
            open_group = groups[-1]
            target_size = rng.randint(2, settings.max_turns)
    return groups
