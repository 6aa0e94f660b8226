"""Rollout metrics, checks for a collapsed policy or failed grading, and the `rollouts.jsonl` log."""

from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path

from searchtune.rewards.graders.grading import check_judge_responded
from searchtune.settings.training import RlSettings
from searchtune.training.checkpoints import ROLLOUTS_FILE
from searchtune.training.rl.task_sampler import GUARDRAIL_FIELD
from searchtune.types import Group, Row, StopReason, Task
from searchtune.utils.errors import RunError
from searchtune.utils.files import append_rows, format_jsonl
from searchtune.utils.logging import logger
from searchtune.utils.stats import compute_mean

MAX_CONSECUTIVE_UNJUDGED = 16
MAX_UNGRADED_FRACTION = 0.75
MAX_UNGRADED_STEPS = 3
_SCORE_FIELDS = ("reward", "base", "preference", "abstained", "tool_penalty", "length_penalty")
_SUPPORT_FIELDS = ("support", "citation_precision", "citation_recall")
_COLLAPSE_ACTIONS = {"searches": "ran a search", "answer_rate": "gave an answer"}


class RolloutMonitor:
    """Checks that depend on earlier steps."""

    def __init__(self) -> None:
        self._ungraded_step_count = 0
        self._unjudged_scores: list[Row] = []
        self._previous_metrics: Row = {}

    def check_grading(self, step: int, groups: Sequence[Group]) -> None:
        """Raise if most rollouts cannot be graded, so that the run does not train on the few that can."""
        scores = [score for group in groups for score in group.scores]
        judge_scores = [score for score in scores if score.judged is not None]
        if any(score.judged for score in judge_scores):
            self._unjudged_scores = []
        else:
            self._unjudged_scores += [vars(score) for score in judge_scores]
        if len(self._unjudged_scores) >= MAX_CONSECUTIVE_UNJUDGED:
            check_judge_responded(self._unjudged_scores)

        ungraded_scores = [score for score in scores if score.base is None]
        is_mostly_ungraded = len(ungraded_scores) > MAX_UNGRADED_FRACTION * len(scores)
        self._ungraded_step_count = self._ungraded_step_count + 1 if is_mostly_ungraded else 0
        if self._ungraded_step_count >= MAX_UNGRADED_STEPS:
            reason = ungraded_scores[0].reason
            raise RunError(f"step {step}: most rollouts were ungraded for {MAX_UNGRADED_STEPS} steps ({reason})")

    def warn_on_collapse(self, step: int, metrics: Row) -> None:
        for warning in find_collapse_warnings(step, metrics, self._previous_metrics):
            logger.warning(warning)
        self._previous_metrics = metrics


def check_rollback_limit(rollback_count: int, settings: RlSettings) -> None:
    if rollback_count > settings.max_rollbacks:
        raise RunError(
            f"the policy collapsed again after {settings.max_rollbacks} rollbacks. The latest checkpoint has the last "
            "good weights; run the same command to continue from it at a lower learning rate"
        )


def compute_rollout_metrics(step: int, groups: Sequence[Group], settings: RlSettings) -> Row:
    """Means are over every group's probe, since the completed groups are not a fair sample."""
    rollouts = [rollout for group in groups for rollout in group.rollouts[: settings.probe_size]]
    scores = [score for group in groups for score in group.scores[: settings.probe_size]]
    segments = [segment for rollout in rollouts for segment in rollout.tokens.segments]
    scored_rollouts = list(zip(rollouts, scores, strict=True))
    call_count = sum(rollout.calls for rollout in rollouts)
    invalid_call_count = sum(rollout.invalid_calls for rollout in rollouts)

    metrics: Row = {name: compute_mean(getattr(score, name) for score in scores) for name in _SCORE_FIELDS}
    if any(score.support is not None for score in scores):
        metrics |= {name: compute_mean(getattr(score, name) for score in scores) for name in _SUPPORT_FIELDS}
        metrics["unsupported_rate"] = compute_mean(
            bool(score.unsupported_sentences) for score in scores if score.base is not None
        )
    if any(rollout.task.is_chat for rollout in rollouts):
        metrics["rubric_base"] = compute_mean(score.base for rollout, score in scored_rollouts if rollout.task.is_chat)
    for name in dict.fromkeys(name for score in scores for name in score.terms):
        metrics[f"term_{name}"] = compute_mean(score.terms.get(name) for score in scores)
    metrics |= {
        "qa_base": compute_mean(score.base for rollout, score in scored_rollouts if _is_question(rollout.task)),
        "calls": call_count / len(rollouts),
        "searches": (call_count - invalid_call_count) / len(rollouts),
        "redundant_turns": compute_mean(len(rollout.redundant_turns) for rollout in rollouts),
        "evidence": compute_mean(score.evidence for score in scores),
        "valid_call_rate": 1 - invalid_call_count / call_count if call_count else None,
        "answer_rate": compute_mean(rollout.stop_reason is StopReason.ANSWERED for rollout in rollouts),
        "length": compute_mean(rollout.length for rollout in rollouts),
        "loser_length": compute_mean(rollout.length for rollout, score in scored_rollouts if score.base == 0),
        # The mean negative logprob of the sampled tokens is an unbiased entropy estimate, and needs no forward pass.
        "entropy": compute_mean(-logprob for segment in segments for logprob in segment.logprobs),
        "tied_groups": compute_mean(len({score.base for score in group.scores} - {None}) <= 1 for group in groups),
        "ungraded": sum(score.base is None for score in scores),
        "failures": sum(rollout.failures for rollout in rollouts),
        "timeouts": sum(rollout.timeouts for rollout in rollouts),
    }
    for name in settings.guardrail_shares:
        if bases := [
            score.base for rollout, score in scored_rollouts if rollout.task.extra.get(GUARDRAIL_FIELD) == name
        ]:
            metrics[f"{name}_base"] = compute_mean(bases)
    if settings.probes_groups:
        metrics |= {"probed_groups": len(groups), "rollouts": sum(len(group.rollouts) for group in groups)}
    if settings.max_staleness:
        metrics |= _compute_staleness_metrics(step, groups)
    return metrics


def find_collapse_warnings(step: int, metrics: Row, previous_metrics: Row) -> Iterator[str]:
    """A condition is reported at the step where it begins, not at every step where it persists."""
    for name, action in _COLLAPSE_ACTIONS.items():
        if metrics[name] == 0 and previous_metrics.get(name) != 0:
            yield f"Step {step}: no rollout {action}. Check rollouts.jsonl; more SFT or a lower learning rate may help"
    if metrics["tied_groups"] == 1 and previous_metrics.get("tied_groups") != 1:
        yield f"Step {step}: every group was all correct or all incorrect, so correctness produced no advantage"


def log_rollouts(output_directory: Path, step: int, groups: Sequence[Group], settings: RlSettings) -> None:
    """The size limit grows linearly to `rollouts_mb` at the last step, so the logged groups span the entire run."""
    path = output_directory / ROLLOUTS_FILE
    max_bytes = (settings.rollouts_mb or inf) * 1e6 * step / settings.steps
    remaining_bytes = max_bytes - (path.stat().st_size if path.exists() else 0)
    rows: list[Row] = []
    for group_index, group in enumerate(groups):
        group_rows = [
            {"step": step, "group": group_index, "answers": rollout.task.answers, "answerable": rollout.task.answerable}
            | vars(score)
            | rollout.summary()
            for rollout, score in zip(group.rollouts, group.scores, strict=True)
        ]
        if settings.rollouts_mb:
            remaining_bytes -= len(format_jsonl(group_rows).encode())
            if remaining_bytes < 0:
                break
        rows += group_rows
    append_rows(path, rows)


def _is_question(task: Task) -> bool:
    return not task.is_chat and GUARDRAIL_FIELD not in task.extra


def _compute_staleness_metrics(step: int, groups: Sequence[Group]) -> Row:
    """A token's staleness is the number of steps between the policy that sampled it and the one that trains on it."""
    versions_by_rollout = [
        [version for segment in rollout.tokens.segments for version in segment.versions]
        for group in groups
        for rollout in group.rollouts
    ]
    staleness = [step - 1 - version for versions in versions_by_rollout for version in versions]
    return {
        "staleness": compute_mean(staleness),
        "max_staleness": max(staleness, default=None),
        "partial_rollouts": compute_mean(len(set(versions)) > 1 for versions in versions_by_rollout),
    }
