"""Runs an evaluation's episodes, loading each model once, and adds costs and side-by-side scores to their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from searchtune.agent.loop import Agent
from searchtune.agent.streaming import Responder
from searchtune.commands.evaluation.plan import EvalModel, EvalPlan
from searchtune.commands.loaders.preference import CachedPreferenceScorer
from searchtune.commands.loaders.search import get_search_price
from searchtune.commands.loaders.tasks import TaskSet
from searchtune.evals.metrics import MAIN_SUITE
from searchtune.evals.runner import EvalJob, EvalRunner
from searchtune.evals.side_by_side import score_against_references
from searchtune.evals.suites import Probe, build_probes
from searchtune.types import Row, Usage
from searchtune.utils.files import format_jsonl, write_text


@dataclass
class EvalCell:
    """One cell of the evaluation grid: a model, a task set and a tool call budget."""

    model: EvalModel
    task_set: TaskSet
    budget: int
    is_main_budget: bool
    """Suites run only at the main budget, which is also the default for thresholds."""
    jobs: list[EvalJob]
    rows: list[Row] = field(default_factory=list)

    @property
    def main_rows(self) -> list[Row]:
        return [row for row in self.rows if row["suite"] == MAIN_SUITE]


class GridRunner:
    def __init__(self, plan: EvalPlan) -> None:
        self._plan = plan
        self._runner = EvalRunner(plan.output_directory / "rollouts.jsonl", plan.grading, plan.settings.seed)
        self._suite_probes = {
            task_set.key: build_probes(plan.suites, task_set.tasks, include_built_in=task_set is plan.task_sets[0])
            for task_set in plan.task_sets
        }
        self._references: dict[str, list[Row]] = {}
        """The baseline's rows for the side-by-side suite, by task set key."""

    def run_cells(self) -> list[EvalCell]:
        """Models are loaded one at a time, and only if they have pending episodes."""
        plan = self._plan
        cells = []
        for name, model in plan.models.items():
            load_responder = cache(partial(model.loader.load_responder, plan.search, plan.settings.temperature))
            for variant in filter(None, (plan.rag_baselines.get(name), model)):
                cells += self._run_model(variant, load_responder)
        cells.sort(key=lambda cell: plan.task_sets.index(cell.task_set))
        if self._references:
            self._score_side_by_side(cells)
        return cells

    def _run_model(self, model: EvalModel, load_responder: Callable[[], Responder]) -> list[EvalCell]:
        plan = self._plan

        def load_agent() -> Agent:
            responder = load_responder()
            return Agent(responder.policy, responder.tools, model.agent, force_answer=True)  # as in `ask` and `serve`

        runtime = plan.get_runtime(model)
        cells = [
            self._build_cell(model, task_set, budget)
            for task_set in plan.task_sets
            for budget in plan.get_budgets(model)
        ]
        # All cells share one queue, so that none waits for another's slowest episode.
        jobs = [job for cell in cells for job in cell.jobs]
        self._runner.run_jobs(_select_main_jobs(jobs), load_agent, f"eval {model.name}", runtime)
        suite_jobs = [job for job in jobs if job.probe.suite != MAIN_SUITE]
        self._runner.run_jobs(suite_jobs, load_agent, f"suites {model.name}", runtime)
        for cell in cells:
            cell.rows = self._runner.get_rows(cell.jobs)
            self._add_costs(cell)

        if "side_by_side" in plan.suites and model.name == plan.baseline:
            # Sampled with another seed; otherwise the baseline's replies would be compared with themselves.
            log_path = plan.output_directory / "references.jsonl"
            reference_runner = EvalRunner(log_path, plan.grading, plan.settings.seed + 1, grade_answers=False)
            for cell in cells:
                if cell.is_main_budget:
                    main_jobs = _select_main_jobs(cell.jobs)
                    reference_runner.run_jobs(main_jobs, load_agent, f"references {model.name}", runtime)
                    self._references[cell.task_set.key] = reference_runner.get_rows(main_jobs)
        return cells

    def _build_cell(self, model: EvalModel, task_set: TaskSet, budget: int) -> EvalCell:
        metadata: Row = {"model": model.name, "weights": model.loader.model_fingerprint}
        metadata |= {"tasks": task_set.name, "tasks_key": task_set.key, "budget": budget}
        is_main_budget = budget == self._plan.get_main_budget(model)
        probes = [Probe(MAIN_SUITE, task) for task in task_set.tasks]
        if is_main_budget:
            skipped_suite = "tool_calls" if model.rag_of else None  # a RAG baseline has no tools to forbid
            probes += [probe for probe in self._suite_probes[task_set.key] if probe.suite != skipped_suite]
        return EvalCell(model, task_set, budget, is_main_budget, [EvalJob(metadata, probe) for probe in probes])

    def _add_costs(self, cell: EvalCell) -> None:
        """Costs use current prices without cache discounts, so they are not stored in the log."""
        settings = self._plan.settings
        pricing = cell.model.loader.get_pricing(settings.grading.prices)
        price_per_thousand = settings.search_price
        if price_per_thousand is None:
            price_per_thousand = get_search_price(self._plan.search)
        for row in cell.rows:
            if price_per_thousand is not None:
                row["search_cost"] = max(0, row["searches"] - row["failures"]) * price_per_thousand / 1000
            if pricing:
                row["cost"] = sum(pricing(Usage(*turn)) for turn in row["usage"] or [])

    def _score_side_by_side(self, cells: Sequence[EvalCell]) -> None:
        """A judge is billed per pair, so it scores the main budget only."""
        plan = self._plan
        scorer = (
            CachedPreferenceScorer(plan.preference, plan.output_directory / "preferences.jsonl")
            if plan.preference
            else plan.grading.judge
        )
        assert scorer
        concurrency = plan.settings.runtime.get_concurrency()
        for task_set in plan.task_sets:
            scored_cells = (
                cell for cell in cells if cell.task_set is task_set and (cell.is_main_budget or plan.preference)
            )
            rows = [row for cell in scored_cells for row in cell.main_rows]
            score_against_references(rows, self._references[task_set.key], task_set.tasks, scorer, concurrency)
        fields = ("model", "tasks_key", "budget", "task_id", "preference", "win", "decided_by")
        scores = ({name: row.get(name) for name in fields} for cell in cells for row in cell.rows if "win" in row)
        write_text(plan.output_directory / "side_by_side.jsonl", format_jsonl(scores))


def _select_main_jobs(jobs: Sequence[EvalJob]) -> list[EvalJob]:
    return [job for job in jobs if job.probe.suite == MAIN_SUITE]
