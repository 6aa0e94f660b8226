"""`run --pilot N`: runs every stage on N items, and projects the time and cost of the full run."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any

from searchtune.commands.launch import distributed_command
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.recipe.run import run_recipe
from searchtune.commands.recipe.workload import count_workload
from searchtune.report.estimates import format_recipient_lines
from searchtune.search.web.remote_search import get_search_cache_directory
from searchtune.training.checkpoints import METRICS_FILE
from searchtune.types import Row
from searchtune.utils.files import PathLike, read_log, write_text
from searchtune.utils.logging import logger
from searchtune.utils.run_directory import FORMAT_VERSION
from searchtune.utils.spending import SpendingLedger

PILOT_STEPS = 2
MIN_TEST_SHARE = 0.25  # a smaller share of so few questions could round to zero


@distributed_command
def pilot(recipe: PathLike, out: PathLike, items: int = 20, overrides: Mapping[str, Any] | None = None) -> Row:
    """Run a scaled-down recipe in the directory OUT-pilot.

    Returns each stage's measured and projected `seconds` and `dollars` (None if a price is unknown), and the external
    `recipients` of the user's text.
    """
    output_directory = Path(out).resolve()
    pilot_directory = output_directory.with_name(f"{output_directory.name}-pilot")
    full_plan = RecipePlan(read_recipe(recipe, overrides), pilot_directory)
    recipients = full_plan.list_recipients()
    logger.info("\n".join(format_recipient_lines(recipients)))  # before any request is sent
    pilot_overrides = dict(overrides or {}) | _build_pilot_overrides(full_plan, items)
    pilot_plan = RecipePlan(read_recipe(recipe, pilot_overrides), pilot_directory)

    ledger_directories = {Path(full_plan.grading.ledger or pilot_directory).expanduser()}
    if full_plan.search_settings:
        ledger_directories.add(get_search_cache_directory(full_plan.search_settings))
    meter = _StageMeter(pilot_directory / "pilot.json", [SpendingLedger(directory) for directory in ledger_directories])
    run_recipe(pilot_plan.recipe, pilot_directory, stage_context=meter.measure_stage)
    stages = {
        stage: meter.usage[stage] | _project_usage(stage, meter.usage[stage], full_plan, pilot_plan)
        for stage in full_plan.stages
    }
    return {"folder": str(pilot_directory), "stages": stages, "recipients": recipients}


class _StageMeter:
    """Records time and cost per stage. They are persisted, because a resumed pilot skips its finished stages."""

    def __init__(self, path: Path, ledgers: list[SpendingLedger]) -> None:
        self._path = path
        self._ledgers = ledgers
        self.usage: dict[str, Row] = json.loads(path.read_bytes())["stages"] if path.exists() else {}

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        usage = self.usage.setdefault(stage, {"seconds": 0.0, "dollars": 0.0, "finished": False})
        start_time = time.perf_counter()
        initial_totals = {row["service"]: row for row in self._read_totals()}
        was_finished = usage["finished"]
        try:
            yield
            usage["finished"] = True
        finally:
            if not was_finished:
                usage["seconds"] += time.perf_counter() - start_time
                self._add_cost(usage, initial_totals)
                write_text(self._path, json.dumps({"format_version": FORMAT_VERSION, "stages": self.usage}))

    def _add_cost(self, usage: Row, initial_totals: dict[str, Row]) -> None:
        for row in self._read_totals():
            initial_row = initial_totals.get(row["service"], {})
            if row == initial_row:
                continue
            initial_cost = initial_row.get("at_most", 0)
            if None in (usage["dollars"], row["at_most"], initial_cost):
                usage["dollars"] = None
            else:
                usage["dollars"] = usage["dollars"] + row["at_most"] - initial_cost

    def _read_totals(self) -> list[Row]:
        return [row for ledger in self._ledgers for row in ledger.get_totals()]


def _build_pilot_overrides(plan: RecipePlan, item_count: int) -> Row:
    overrides: Row = {
        "synth.count": min(item_count, plan.recipe.synth.count),
        "synth.test_share": max(MIN_TEST_SHARE, plan.recipe.synth.test_share),
        "rl.prompts": min(plan.rl.prompts, max(ceil(item_count / PILOT_STEPS), plan.rl.loss.minibatches)),
        "rl.holdout": 0,
        "data.validation": None,
        "eval.require": [],
    }
    for stage in ("demos", "rubrics", "eval"):
        overrides[f"{stage}.limit"] = min(item_count, getattr(plan, stage).limit or item_count)
    for stage, (_, settings) in plan.training_stages.items():
        overrides[f"{stage}.steps"] = min(PILOT_STEPS, settings.steps)
        overrides[f"{stage}.runtime.trackers"] = []
    return overrides


def _project_usage(stage: str, usage: Row, full_plan: RecipePlan, pilot_plan: RecipePlan) -> Row:
    """Scale `usage` linearly. Model loading is counted once where the metrics separate it from step time."""
    scale = _count_work_units(stage, full_plan) / _count_work_units(stage, pilot_plan)
    setup_seconds = 0.0
    if stage in ("sft", "preference"):
        step_seconds = sum(row["seconds"] for row in read_log(pilot_plan.output_directory / stage / METRICS_FILE))
        setup_seconds = max(0.0, usage["seconds"] - step_seconds)
    return {
        "projected_seconds": setup_seconds + (usage["seconds"] - setup_seconds) * scale,
        "projected_dollars": None if usage["dollars"] is None else usage["dollars"] * scale,
    }


def _count_work_units(stage: str, plan: RecipePlan) -> float:
    """Return rollouts for RL, steps for the other training stages, and items for the rest."""
    workload = count_workload(plan)
    unit_counts = {
        "synth": plan.recipe.synth.count,
        "demos": workload.demo_tasks,
        "sft": plan.sft.steps,
        "rubrics": workload.rubric_prompts,
        "preference": plan.preference.steps,
        "rl": workload.rl_rollouts + workload.validation_episodes,
        "eval": workload.test_tasks,
    }
    return unit_counts.get(stage, 1)
