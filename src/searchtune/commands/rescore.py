"""The `rescore` command: recomputes the rewards in a run's `rollouts.jsonl` with different reward settings."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat

from searchtune.commands.loaders.objective import IMPLIED_VALUES
from searchtune.commands.output_file import OutputFile
from searchtune.data.tasks import read_tasks
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward import RolloutOutcome, sample_tool_baseline, score_with_baseline
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.rewards.turn_credit import add_turn_advantages
from searchtune.settings.base import Proportion, Settings
from searchtune.settings.grading import RescoreSettings
from searchtune.settings.reward import RewardSettings
from searchtune.types import Grade, Group, Message, Row, StopReason, SupportResult, Task, TokenSequence, Trajectory
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.files import PathLike, compute_file_fingerprint
from searchtune.utils.readers.formats import read_rows
from searchtune.utils.run_directory import CONFIG_FILE, read_config
from searchtune.utils.seeds import create_rng

_TRAJECTORY_FIELDS = {
    "budget",
    "messages",
    "stop_reason",
    "calls",
    "invalid_calls",
    "failures",
    "timeouts",
    "redundant_turns",
}
GROUPS_PER_BATCH = 64
MAX_CONCURRENT_GROUPS = 16


class SavedRollout(Settings):
    model_config = ConfigDict(extra="ignore")

    step: int
    group: int
    task_id: str
    budget: int
    messages: Annotated[list[Message], Field(min_length=1)]
    stop_reason: StopReason
    calls: NonNegativeInt
    invalid_calls: NonNegativeInt
    failures: NonNegativeInt
    timeouts: NonNegativeInt
    redundant_turns: list[NonNegativeInt] = Field(default_factory=list)
    answerable: bool = True
    length: Annotated[int, Field(ge=1, le=10**7)]
    base: Literal[0, 1] | None
    abstained: bool
    preference: Proportion | None
    reference_length: PositiveFloat | None
    tool_baseline: int | None
    reward: float | None
    advantage: float
    reason: str = ""
    rubrics: list[Any] = Field(default_factory=list)
    judged: bool | None = None
    support: Proportion | None = None
    unsupported_sentences: list[str] = Field(default_factory=list)
    citation_precision: Proportion | None = None
    citation_recall: Proportion | None = None

    @property
    def group_key(self) -> tuple[int, int]:
        return self.step, self.group

    def to_outcome(self) -> RolloutOutcome:
        if self.failures or self.base is None:
            grade = Grade.UNGRADED
        elif self.base:
            grade = Grade.CORRECT
        else:
            grade = Grade.ABSTAINED if self.abstained else Grade.INCORRECT
        preference = 1.0 if self.preference is None else self.preference
        support = None
        if self.support is not None:
            support = SupportResult(
                self.support, self.unsupported_sentences, self.citation_precision, self.citation_recall
            )
        return RolloutOutcome(grade, self.calls, self.length, self.reference_length, preference, support)

    def to_trajectory(self, task: Task) -> Trajectory:
        """Token ids are not saved, so the trajectory has placeholders for its `length` sampled tokens."""
        return Trajectory(
            task if self.answerable else replace(task, answerable=False),  # `rl` derives unanswerable tasks
            tokens=TokenSequence(completion_indices=[0] * self.length),
            **self.model_dump(include=_TRAJECTORY_FIELDS),
        )


_RolloutLine = tuple[Row, SavedRollout]


def rescore(rollouts: PathLike, tasks: PathLike, out: PathLike | None = None, **settings: Any) -> Row:
    """Recompute the rewards in `rollouts.jsonl`, and return a summary of the changes. See `RescoreSettings`.

    `settings` override those saved in the run directory. Only the reward functions in `settings` are run.
    """
    path = Path(rollouts) / "rollouts.jsonl" if Path(rollouts).is_dir() else Path(rollouts)
    rescore_settings = RescoreSettings.parse(settings)
    run_settings = read_config(path.parent).get("reward", {}) if (path.parent / CONFIG_FILE).exists() else {}
    reward = RewardPipeline(
        RewardSettings.parse(
            IMPLIED_VALUES["reward"] | run_settings | {"functions": []} | rescore_settings.reward.dump_explicit()
        )
    )
    tasks_by_id = {task.id: task for task in read_tasks(Path(tasks))}
    stats = _RescoreStats()
    rows = _rescore_rows(path, tasks_by_id, reward, stats)
    if out:
        OutputFile(
            out, ["rescore", compute_file_fingerprint(path), reward.settings.dump_all(), reward.version]
        ).write_rows(rows)
    else:
        deque(rows, maxlen=0)  # consume the iterator, which updates `stats`
    return stats.summarize()


class _RunningMeans:
    """Running means by name. None values are skipped."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        self._counts = Counter[str]()

    def add_values(self, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                self._sums[name] += value
                self._counts[name] += 1

    def get_means(self) -> Row:
        return {name: total / self._counts[name] for name, total in self._sums.items()}


class _RescoreStats:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(("rollouts", "failed", "reversed", "wrong_above_right"), 0)
        self.first_failure = ""
        self._rewards = _RunningMeans()
        self._terms = _RunningMeans()

    def add_group(self, lines: list[_RolloutLine], group: Group) -> None:
        for (_, saved), rescored in zip(lines, group.scores, strict=True):
            self.counts["rollouts"] += 1
            self.counts["reversed"] += saved.advantage * rescored.advantage < 0
            if rescored.base is None and saved.base is not None:
                self.counts["failed"] += 1
                self.first_failure = self.first_failure or rescored.reason
            self._rewards.add_values({"reward_before": saved.reward, "reward": rescored.reward})
            self._terms.add_values(rescored.terms)
        incorrect, correct = ([score.advantage for score in group.scores if score.base == base] for base in (0, 1))
        self.counts["wrong_above_right"] += bool(incorrect and correct and max(incorrect) > min(correct))

    def summarize(self) -> Row:
        means: Row = {"reward_before": None, "reward": None} | self._rewards.get_means()
        return self.counts | means | {"terms": self._terms.get_means()}


def _rescore_rows(path: Path, tasks: Mapping[str, Task], reward: RewardPipeline, stats: _RescoreStats) -> Iterator[Row]:
    async def rescore_group(lines: list[_RolloutLine]) -> Group:
        group = await reward.apply_functions(_rebuild_group([saved for _, saved in lines], tasks, reward.settings))
        return add_turn_advantages(compute_advantages(group, reward.settings), reward.settings)

    groups = _read_groups(path, tasks)
    if reward.settings.scores_incorrect_rollouts:
        groups = _check_incorrect_preferences(groups, path)
    while batch := list(islice(groups, GROUPS_PER_BATCH)):
        for lines, group in zip(batch, map_concurrently(rescore_group, batch, MAX_CONCURRENT_GROUPS), strict=True):
            stats.add_group(lines, group)
            yield from (row | vars(score) for (row, _), score in zip(lines, group.scores, strict=True))
    if not stats.counts["rollouts"]:
        raise InputError(f"{path}: no rollouts")
    if stats.first_failure and stats.summarize()["reward"] is None:
        raise RunError(stats.first_failure)


def _read_groups(path: Path, tasks: Mapping[str, Task]) -> Iterator[list[_RolloutLine]]:
    """Stream the groups in `path`. A group's lines must be consecutive, as `rl` writes them."""
    seen_keys: set[tuple[int, int]] = set()
    previous_key = None

    def parse_line(row: Row) -> _RolloutLine:
        nonlocal previous_key
        saved = SavedRollout.parse(row, "not a rollout that `rl` saved")
        if saved.task_id not in tasks:
            raise InputError(f"the task {saved.task_id!r} is not in --tasks")
        if saved.group_key != previous_key and saved.group_key in seen_keys:
            raise InputError(f"step {saved.step}, group {saved.group} is repeated; a group's lines must be consecutive")
        seen_keys.add(saved.group_key)
        previous_key = saved.group_key
        return row, saved

    return (list(lines) for _, lines in groupby(read_rows(path, parse_line), lambda line: line[1].group_key))


def _rebuild_group(rollouts: Sequence[SavedRollout], tasks: Mapping[str, Task], settings: RewardSettings) -> Group:
    """Score `rollouts` with their saved verdicts, and with the saved tool-call baseline if the run sampled one."""
    outcomes = [rollout.to_outcome() for rollout in rollouts]
    baseline = next((rollout.tool_baseline for rollout in rollouts if rollout.tool_baseline is not None), None)
    if baseline is None:
        baseline = sample_tool_baseline(outcomes, create_rng(*rollouts[0].group_key))
    scores = score_with_baseline(outcomes, baseline if settings.penalties == "anchored" else None, settings)
    return Group(
        [rollout.to_trajectory(tasks[rollout.task_id]) for rollout in rollouts],
        [
            replace(score, reason=rollout.reason, rubrics=rollout.rubrics, judged=rollout.judged)
            for score, rollout in zip(scores, rollouts, strict=True)
        ],
    )


def _check_incorrect_preferences(groups: Iterator[list[_RolloutLine]], path: Path) -> Iterator[list[_RolloutLine]]:
    """Raise `InputError` if an incorrect rollout lacks its preference score. Without a model, every score is 1."""
    has_missing_score = has_model_score = False
    for lines in groups:
        has_missing_score |= any(saved.base == 0 and saved.preference is None for _, saved in lines)
        has_model_score |= any(saved.preference not in (None, 1) for _, saved in lines)
        if has_missing_score and has_model_score:
            raise InputError(
                f"{path}: `sum` needs incorrect rollouts' preference scores, which a gated run does not compute"
            )
        yield lines
