"""Per-turn advantages: credit for retrieving evidence, and a cost for redundant calls. See docs/method.md."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from searchtune.rewards.evidence import ANSWER_TEXT, Evidence, list_task_evidence, track_evidence
from searchtune.rewards.reward import REPLACEMENT_TERM
from searchtune.settings.reward import RewardSettings
from searchtune.types import Group, Trajectory


def compute_turn_credits(
    rollouts: Sequence[Trajectory], is_correct: Sequence[bool], settings: RewardSettings
) -> list[list[float]]:
    """Return one value per turn of each of a task's graded `rollouts`.

    Evidence is relative to the rollouts that reached the same turn with the same evidence. The cost of redundancy is
    absolute, so that it remains when every rollout has the same habit.
    """
    task_evidence = list_task_evidence(rollouts[0].task)
    # The answer's text alone can be a coincidence, and a gold passage's excerpt can omit the answer.
    is_sufficient = ANSWER_TEXT in task_evidence and len(task_evidence) > 1
    histories = [track_evidence(rollout) for rollout in rollouts]
    credits = [[0.0] * (len(history) - 1) for history in histories]
    gains_by_state = defaultdict[tuple[int, Evidence], dict[int, int]](dict)
    for rollout_index, history in enumerate(histories):
        # A correct answer shows that no more evidence was needed.
        for turn_index, (before, after) in enumerate(pairwise(history[:-1] if is_correct[rollout_index] else history)):
            gains_by_state[turn_index, before][rollout_index] = len(after - before)
        rollout = rollouts[rollout_index]
        redundant_turns = set(rollout.redundant_turns)
        if is_sufficient and not rollout.tokens.earlier_segments:  # dropped evidence may be needed again
            redundant_turns |= {index for index, before in enumerate(history[:-2]) if before == task_evidence}
        for turn_index in redundant_turns:
            credits[rollout_index][turn_index] -= settings.redundancy_weight
    evidence_count = len(task_evidence) or 1
    for (turn_index, _), gains in gains_by_state.items():
        mean_gain = fmean(gains.values())
        for rollout_index, gain in gains.items():
            credits[rollout_index][turn_index] += settings.evidence_weight * (gain - mean_gain) / evidence_count
    return credits


def add_turn_advantages(group: Group, settings: RewardSettings) -> Group:
    """Set `evidence` and `turn_advantages`, after `compute_advantages`.

    Credit never lifts a turn of an incorrect rollout above a turn of a correct one.
    """
    scores = {index: score for index, score in enumerate(group.scores) if score.base is not None}
    if len(scores) < 2 or any(REPLACEMENT_TERM in score.terms for score in scores.values()):
        return group
    rollouts = [group.rollouts[index] for index in scores]
    credits = compute_turn_credits(rollouts, [bool(score.base) for score in scores.values()], settings)
    advantages = {
        index: [score.advantage + credit for credit in turn_credits]
        for (index, score), turn_credits in zip(scores.items(), credits, strict=True)
    }
    if correct_indices := [index for index, score in scores.items() if score.base]:
        ceiling = min(min(advantages[index], default=scores[index].advantage) for index in correct_indices)
        min_correct_advantage = min(scores[index].advantage for index in correct_indices)
        for index in scores.keys() - correct_indices:
            # An ablation or a custom term may invert the ranking itself, and keeps that margin.
            margin = scores[index].advantage - min_correct_advantage
            limit = scores[index].advantage if margin > 0 else ceiling
            advantages[index] = [min(advantage, limit) for advantage in advantages[index]]

    evidence_count = len(list_task_evidence(rollouts[0].task))
    for (index, score), rollout in zip(scores.items(), rollouts, strict=True):
        scores[index] = replace(
            score,
            evidence=len(track_evidence(rollout)[-1]) / evidence_count if evidence_count else None,
            turn_advantages=advantages[index] if set(advantages[index]) - {score.advantage} else [],
        )
    return replace(group, scores=[scores.get(index, score) for index, score in enumerate(group.scores)])
