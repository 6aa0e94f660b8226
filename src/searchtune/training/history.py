"""What a run's metrics imply for its checkpoints: the best one, a collapse, and the one to roll back to.

The state is derived from `metrics.jsonl` alone, so a resumed run makes the same decisions.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf, isfinite, log, sqrt
from pathlib import Path
from statistics import fmean

from searchtune.settings.training import RlSettings, TrainSettings
from searchtune.training.checkpoints import METRICS_FILE
from searchtune.types import Row
from searchtune.utils.files import read_log
from searchtune.utils.stats import compute_mean

WINDOW_STEPS = 10
MAX_COLLAPSED_RATIO = 0.5
MIN_COLLAPSE_STATISTIC = 20  # a p-value of 4e-6, since every step tests several windows
EXPLOSION_RATIO = 20
EXPLOSION_STEPS = 2
MIN_GRADIENT_STEPS = 5
ROLLBACK_RATE_FACTOR = 0.5


@dataclass(frozen=True)
class Collapse:
    first_step: int
    description: str


class RunHistory:
    """Outside RL, it selects the latest checkpoint and never rolls back."""

    def __init__(self, output_directory: Path, settings: TrainSettings) -> None:
        self._checkpoint_every = settings.checkpoint_every
        self._rl_settings = settings if isinstance(settings, RlSettings) else None
        self.rollback_count = 0
        self.scores: dict[int, float] = {}
        """Held-out scores by step. Step 0 is the starting model."""
        self._score_margin = 0.0
        self._last_rollback_step: int | None = None
        self._recent_rows = deque[Row](maxlen=2 * WINDOW_STEPS)
        self._restore_steps = [0]
        for row in read_log(output_directory / METRICS_FILE) if self._rl_settings else []:
            self.add_row(row)

    @property
    def learning_rate_factor(self) -> float:
        return ROLLBACK_RATE_FACTOR**self.rollback_count

    def add_row(self, row: Row) -> None:
        if not (settings := self._rl_settings):
            return
        step = row["step"]
        for prefix, scored_step in (("start", 0), ("eval", step)):
            score = compute_mean(row.get(f"{prefix}_{name}") for name in ("accuracy", "rubric_pass_rate"))
            if score is not None:
                self.scores[scored_step] = score
                if settings.preference_model or settings.reward.functions:  # RL also optimizes what the score omits
                    self._score_margin = 0.5 / sqrt(row.get(f"{prefix}_count") or inf)  # the largest standard error
        if row.get("rollback_step") is not None:
            self.rollback_count += 1
            self._last_rollback_step = step
            self._recent_rows.clear()
            self._restore_steps = [step]
            return
        if self._last_rollback_step is None or step > self._last_rollback_step + settings.max_staleness:
            self._recent_rows.append(row)
        steps = [*self._restore_steps, step] if step % self._checkpoint_every == 0 else self._restore_steps
        # Keep the latest checkpoint that precedes any detectable collapse, its successor, and the newest.
        safe_index = max(0, sum(saved_step < step - WINDOW_STEPS for saved_step in steps) - 1)
        self._restore_steps = sorted({*steps[safe_index : safe_index + 2], steps[-1]})

    def find_collapse(self, row: Row) -> Collapse | None:
        """`row` is the current step's, and has not been added."""
        if not (self._rl_settings and self._rl_settings.max_rollbacks):
            return None
        rows = [*self._recent_rows, row]
        return _find_reward_collapse(rows, self._rl_settings.prompts) or _find_gradient_explosion(rows)

    def select_restore_step(self, collapse: Collapse, saved_steps: Collection[int]) -> int:
        """The weights after `first_step - 1` produced the first bad step, so the checkpoint must precede them."""
        steps = [step for step in self._restore_steps if step in saved_steps] or sorted(saved_steps)
        return max((step for step in steps if step < collapse.first_step - 1), default=steps[0])

    def select_model_step(self, saved_steps: Collection[int]) -> int:
        """Return the latest step that has the best held-out score, or else the latest step."""
        scores = {step: score for step, score in self.scores.items() if step in saved_steps}
        if not (scores and self._rl_settings and self._rl_settings.keep_best):
            return max(saved_steps)
        min_score = min(max(self.scores.values()) - self._score_margin, max(scores.values()))
        return max(step for step, score in scores.items() if score >= min_score)

    def describe_step(self, step: int) -> str:
        scores = ", ".join(
            f"{self.scores[other]:.1%} at step {other}" for other in sorted({min(self.scores), step, max(self.scores)})
        )
        return f"model/ holds {f'step {step}' if step else 'the starting model'}. Held-out score: {scores}"

    def list_required_steps(self, is_training: bool) -> set[int]:
        """Return the steps whose checkpoints must exist, besides the latest."""
        settings = self._rl_settings
        steps = set(self._restore_steps if is_training and settings and settings.max_rollbacks else ())
        return steps | (
            {self.select_model_step(self.scores)} if settings and settings.keep_best and self.scores else set()
        )


def _find_reward_collapse(rows: Sequence[Row], groups_per_step: int) -> Collapse | None:
    """Compare the last steps' `base` with the steps' before, by a likelihood-ratio test. A group is one trial."""
    rows = [row for row in rows if row["base"] is not None]
    collapses = []
    for split_index in range(max(1, len(rows) - WINDOW_STEPS), len(rows)):
        earlier_rates = [row["base"] for row in rows[:split_index][-WINDOW_STEPS:]]
        recent_rates = [row["base"] for row in rows[split_index:]]
        earlier, recent = fmean(earlier_rates), fmean(recent_rates)
        if recent < MAX_COLLAPSED_RATIO * earlier:
            log_ratio = sum(map(_compute_log_likelihood, (earlier_rates, recent_rates)))
            log_ratio -= _compute_log_likelihood(earlier_rates + recent_rates)
            description = f"`base` fell from {earlier:.0%} to {recent:.0%}"
            collapses.append((2 * groups_per_step * log_ratio, Collapse(rows[split_index]["step"], description)))
    statistic, collapse = max(collapses, key=lambda pair: pair[0], default=(0.0, None))
    return collapse if statistic >= MIN_COLLAPSE_STATISTIC else None


def _compute_log_likelihood(rates: Sequence[float]) -> float:
    """Return the maximum Bernoulli log-likelihood, with one trial per rate."""
    mean = fmean(rates)
    return len(rates) * sum(probability * log(probability) for probability in (mean, 1 - mean) if probability > 0)


def _find_gradient_explosion(rows: Sequence[Row]) -> Collapse | None:
    """Clipping absorbs one spike. The baseline is a maximum, because a step of tied groups has a tiny gradient."""
    norms = [inf if row.get("skipped_updates") else row["grad_norm"] or 0.0 for row in rows]
    earlier_norms = [norm for norm in norms[:-EXPLOSION_STEPS] if norm and isfinite(norm)]
    limit = EXPLOSION_RATIO * max(earlier_norms) if len(earlier_norms) >= MIN_GRADIENT_STEPS else inf
    if len(norms) < EXPLOSION_STEPS or any(norm < limit for norm in norms[-EXPLOSION_STEPS:]):
        return None
    return Collapse(rows[-EXPLOSION_STEPS]["step"], f"`grad_norm` rose to {norms[-1]:.3g}")
