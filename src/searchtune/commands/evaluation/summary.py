"""Builds `summary.json` from an evaluation's cells: results, paired differences and threshold checks."""

from collections.abc import Iterator, Sequence

from searchtune.commands.evaluation.episodes import EvalCell
from searchtune.commands.evaluation.plan import EvalPlan
from searchtune.commands.loaders.search import get_search_spending
from searchtune.evals.runner import (
    compute_breakdown,
    compute_paired_differences,
    find_paired_result,
    list_model_pairs,
    summarize_episodes,
)
from searchtune.types import Row
from searchtune.utils.run_directory import FORMAT_VERSION


def build_summary(plan: EvalPlan, cells: Sequence[EvalCell]) -> Row:
    results = [_build_result(cell) for cell in cells]
    differences = list(_iter_differences(plan, cells))
    checks = list(_iter_threshold_checks(plan, results, differences))
    return {
        "format_version": FORMAT_VERSION,
        "candidate": plan.candidate,
        "results": results,
        "differences": differences,
        "thresholds": checks,
        "passed": all(check["passed"] for check in checks),
        "left_out": [{"tasks": task_set.name, "trained": task_set.excluded_count} for task_set in plan.task_sets],
        "method": _describe_method(plan),
        "spending": plan.grading.get_spending() + get_search_spending(plan.search),
    }


def _build_result(cell: EvalCell) -> Row:
    return {
        "name": cell.model.name,
        "model": cell.model.source,
        "weights": cell.model.loader.model_fingerprint,
        "rag_of": cell.model.rag_of,
        "tasks": cell.task_set.name,
        "tasks_key": cell.task_set.key,
        "budget": cell.budget,
        "main": cell.is_main_budget,
        "unlabelled": sum(not task.is_labelled for task in cell.task_set.tasks),
        **summarize_episodes(cell.rows),
        "breakdowns": {
            name: compute_breakdown(cell.rows, values) for name, values in cell.task_set.breakdown_values.items()
        },
        "agent": cell.model.agent.dump_all(),
    }


def _iter_differences(plan: EvalPlan, cells: Sequence[EvalCell]) -> Iterator[Row]:
    rag_pairs = [(rag_name, name) for name in plan.model_order for rag_name in plan.list_rag_baselines(name)]
    for task_set in plan.task_sets:
        for budget in dict.fromkeys(plan.settings.budgets) or (None,):  # None: every model at its default budget
            # An added RAG baseline has one cell, which is paired with every budget.
            cells_by_name = {
                cell.model.name: cell
                for cell in cells
                if cell.task_set is task_set and (budget in (None, cell.budget) or cell.model.rag_of)
            }
            rows_by_name = {name: cell.rows for name, cell in cells_by_name.items()}
            pairs = [*list_model_pairs(plan.model_order, plan.baseline), *rag_pairs]
            for row in compute_paired_differences(rows_by_name, pairs):
                cell = cells_by_name[row["model"]]
                is_rag = cells_by_name[row["baseline"]].model.agent.search_first and not cell.model.agent.search_first
                yield row | {"tasks": task_set.name, "budget": cell.budget, "main": cell.is_main_budget, "rag": is_rag}


def _iter_threshold_checks(plan: EvalPlan, results: Sequence[Row], differences: Sequence[Row]) -> Iterator[Row]:
    baseline_names = {"change": [plan.baseline], "rag": plan.list_rag_baselines(plan.candidate)}
    for threshold in plan.thresholds:
        for result in results:
            is_target_budget = result["main"] if threshold.budget is None else result["budget"] == threshold.budget
            if result["name"] != plan.candidate or not is_target_budget:
                continue
            if not threshold.reference:
                yield threshold.check_estimate(result)
                continue
            for name in baseline_names[threshold.reference]:
                yield threshold.check_difference(result, find_paired_result(results, name, result), differences)


def _describe_method(plan: EvalPlan) -> dict[str, str]:
    settings = plan.settings
    result_counts = dict.fromkeys(str(model.agent.results) for model in plan.models.values())
    method = {
        "tasks": ", ".join(task_set.name for task_set in plan.task_sets),
        "match_rule": plan.grading.name,
        "search": plan.search.name,
        "results_a_call": ", ".join(result_counts),
        "sampling": f"temperature {settings.temperature:g}, no top-p or top-k, seed {settings.seed}",
    }
    if plan.grading.support_scorer:
        method["support"] = plan.grading.support_scorer.name
    if plan.rag_baselines:
        method["rag_baseline"] = "the same weights and result settings; one search for the user's last message"
    if "side_by_side" in plan.suites:
        scorer = f"model {plan.preference.model_fingerprint}" if plan.preference else settings.grading.judge
        gate = "by fewer unsupported sentences, then " if plan.grading.support_scorer else ""
        method["preference"] = f"{gate}by {scorer} in both orders, against replies of {plan.baseline}"
    return method
