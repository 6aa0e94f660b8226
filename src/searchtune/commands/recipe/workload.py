"""Counts the items that each stage of a plan will process, from its settings and input files."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from searchtune.commands.recipe.plan import RecipePlan
from searchtune.data.tasks import MAX_HOLDOUT


@dataclass(frozen=True)
class Workload:
    demo_tasks: float
    rubric_prompts: float
    rl_rollouts: float
    reference_rollouts: float
    validation_episodes: float
    test_tasks: float


def count_workload(plan: RecipePlan) -> Workload:
    """Assumes that `[synth]` reaches its `count`."""
    synth, rl = plan.recipe.synth, plan.rl
    test_share = 0 if plan.recipe.data.test else synth.test_share
    train_count = plan.row_counts.get("train", synth.count * (1 - test_share))
    holdout_count = 0 if "validation" in plan.row_counts else min(MAX_HOLDOUT, train_count * rl.holdout)
    train_count -= holdout_count
    evaluation_count = 1 + ceil(rl.steps / rl.eval_every)
    references_per_task = rl.references * (rl.group_size if rl.own_references else 1)
    max_rollouts_per_prompt = rl.group_size + (rl.candidates - 1) * (rl.probe_size or rl.group_size)
    test_sizes: Sequence[float] = plan.test_sizes or [max(1, synth.count * test_share)]
    return Workload(
        demo_tasks=_apply_limit(train_count, plan.demos.limit),
        rubric_prompts=_apply_limit(plan.row_counts.get("prompts", 0), plan.rubrics.limit),
        rl_rollouts=rl.steps * rl.prompts * max_rollouts_per_prompt,
        reference_rollouts=min(train_count, rl.steps * rl.prompts * rl.candidates) * references_per_task,
        validation_episodes=plan.row_counts.get("validation", holdout_count) * evaluation_count,
        test_tasks=sum(_apply_limit(size, plan.eval.limit) for size in test_sizes),
    )


def _apply_limit(count: float, limit: int | None) -> float:
    return min(count, limit or count)
