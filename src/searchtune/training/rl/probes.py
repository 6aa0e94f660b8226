"""Decides from a task's first rollouts whether a full group would give a gradient."""

from collections.abc import Sequence

from searchtune.rewards.graders.turns import get_visible_text
from searchtune.rewards.turn_credit import compute_turn_credits
from searchtune.settings.training import RlSettings
from searchtune.training.rl.distillation import get_teacher_name
from searchtune.types import Grade, Trajectory, Verdict

type GradedRollout = tuple[Trajectory, Verdict]


def has_signal(graded_rollouts: Sequence[GradedRollout], settings: RlSettings) -> bool:
    """Differences in length alone do not count: their advantages are too small to be worth a backward pass."""
    members = [(rollout, verdict) for rollout, verdict in graded_rollouts if verdict.grade is not Grade.UNGRADED]
    if len(members) < 2:
        return False
    rollouts = [rollout for rollout, _ in members]
    is_correct = [verdict.grade is Grade.CORRECT for _, verdict in members]
    winners = [member for member, is_winner in zip(members, is_correct, strict=True) if is_winner]
    if get_teacher_name(rollouts[0].task, settings.distill) and not (settings.distill.wrong_only and all(is_correct)):
        return True
    if len(set(is_correct)) > 1 or len({rollout.calls for rollout, _ in winners}) > 1:
        return True
    if settings.reward.functions or settings.reward.scores_incorrect_rollouts:
        scored_rollouts = rollouts
    else:
        scored_rollouts = [rollout for rollout, verdict in winners if settings.preference_model or verdict.support]
    if len(set(map(get_visible_text, scored_rollouts))) > 1:
        return True
    return any(map(any, compute_turn_credits(rollouts, is_correct, settings.reward)))
