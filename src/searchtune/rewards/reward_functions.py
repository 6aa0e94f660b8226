"""Computing a group's rewards from its rollouts and verdicts, including the terms of custom reward functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from random import Random
from typing import Any

from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward import PREFERENCE_THRESHOLD, REPLACEMENT_TERM, RolloutOutcome, score_group
from searchtune.settings.reward import RewardSettings
from searchtune.types import Grade, Group, Score, Task, Trajectory, Verdict
from searchtune.utils.errors import InputError, RunError, ServiceError
from searchtune.utils.logging import WarningLimiter
from searchtune.utils.outages import describe_error
from searchtune.utils.plugins import Plugin, await_if_needed, load_plugin


class RewardPipeline:
    def __init__(self, settings: RewardSettings) -> None:
        """Load the custom reward functions. Call this before loading a model, so that a bad path fails early."""
        self.settings = settings
        self._functions = [load_plugin(path) for path in settings.functions]
        self._warn = WarningLimiter()
        for path, function in zip(settings.functions, self._functions, strict=True):
            if not callable(function.value):
                raise InputError(f"{path}: a reward function must be callable")

    @property
    def version(self) -> str:
        """A fingerprint of the custom reward functions. A run resumes only if it is unchanged."""
        return " ".join(f"{function.name}:{function.version}" for function in self._functions)

    async def compute_rewards(
        self,
        rollouts: Sequence[Trajectory],
        verdicts: Sequence[Verdict],
        preferences: Sequence[float | None],
        reference_lengths: Sequence[float | None],
        rng: Random,
    ) -> Group:
        """Compute one group's rewards. A preference of None counts as 1. `rng` samples the tool-call baseline."""
        outcomes = []
        for rollout, verdict, preference, reference_length in zip(
            rollouts, verdicts, preferences, reference_lengths, strict=True
        ):
            preference_score = resolve_preference_score(preference, rollout.task, verdict)
            outcomes.append(
                RolloutOutcome(
                    verdict.grade, rollout.calls, rollout.length, reference_length, preference_score, verdict.support
                )
            )
        scores = [
            replace(score, reason=verdict.reason, rubrics=verdict.rubrics, judged=verdict.judged)
            for score, verdict in zip(score_group(outcomes, self.settings, rng), verdicts, strict=True)
        ]
        return await self.apply_functions(Group(list(rollouts), scores))

    async def apply_functions(self, group: Group) -> Group:
        """Apply the custom functions in order, each to the previous result. If one fails, `group` becomes ungraded."""
        if all(score.base is None for score in group.scores):
            return group
        for function in self._functions:
            try:
                result = await await_if_needed(function.value(compute_advantages(group, self.settings)))
                group_terms = _parse_terms(result, function, group.scores)
            except RunError:
                raise
            except Exception as error:
                reason = f"the reward function {function.name} failed: {describe_error(error)}"
                self._warn(f"{reason}; such groups are left ungraded")
                ungraded_scores = [
                    Score(None, reference_length=score.reference_length, reason=reason, judged=False)
                    for score in group.scores
                ]
                return replace(group, scores=ungraded_scores)
            scores = [_add_terms(score, terms) for score, terms in zip(group.scores, group_terms, strict=True)]
            group = replace(group, scores=scores)
        return group


def resolve_preference_score(preference: float | None, task: Task, verdict: Verdict) -> float:
    if preference is None:
        return 1.0
    # Without a judge, the preference model could reward a refusal that also contains fabricated claims.
    is_unjudged_refusal = not task.answerable and verdict.grade is Grade.CORRECT and not verdict.judged
    return PREFERENCE_THRESHOLD if is_unjudged_refusal else preference


def _parse_terms(result: Any, function: Plugin, scores: Sequence[Score]) -> list[dict[str, float]]:
    """Convert the return value of `function` to named terms per rollout. Values for ungraded rollouts are ignored."""
    if not isinstance(result, Mapping):
        # Replacing the built-in reward requires an explicit key, so a function's name must not trigger it.
        result = {"own_reward" if function.name == REPLACEMENT_TERM else function.name: result}
    group_terms: list[dict[str, float]] = [{} for _ in scores]
    for name, raw_values in result.items():
        values = list(raw_values) if isinstance(raw_values, Iterable) and not isinstance(raw_values, str) else []
        if len(values) != len(scores):
            raise ServiceError(f"`{name}` has {len(values)} scores for {len(scores)} rollouts")
        for terms, value, score in zip(group_terms, values, scores, strict=True):
            if score.base is None:
                continue
            if not hasattr(value, "__float__") or not isfinite(value):
                raise ServiceError(f"`{name}` has the score {value!r:.40}, which is not a finite number")
            if name != REPLACEMENT_TERM and name in score.terms:
                raise ServiceError(f"another function has already given `{name}`")
            terms[str(name)] = float(value)
    return group_terms


def _add_terms(score: Score, terms: dict[str, float]) -> Score:
    if score.reward is None:
        return score
    if REPLACEMENT_TERM in terms:
        return replace(score, terms=terms, reward=sum(terms.values()))
    return replace(score, terms=score.terms | terms, reward=score.reward + sum(terms.values()))
