"""The training loop that SFT, the reward model and RL share: step counting, resuming, logging and checkpointing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import isfinite
from pathlib import Path

from searchtune.settings.training import TrainSettings
from searchtune.training.checkpoints import METRICS_FILE, CheckpointManager
from searchtune.training.history import RunHistory
from searchtune.training.protocol import Trainer
from searchtune.training.trackers import MetricsTracker, open_trackers
from searchtune.types import Row
from searchtune.utils.distributed import get_world_size
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.files import append_rows
from searchtune.utils.logging import ProgressCallback, logger, track_progress
from searchtune.utils.signals import defer_interrupt

FINAL_LEARNING_RATE_RATIO = 0.1
MAX_NONFINITE_STEPS = 3
_PROGRESS_METRICS = ("loss", "base", "preference", "calls", "teacher_kl", "eval_accuracy")


def compute_learning_rate(step: int, settings: TrainSettings) -> float:
    """The schedule does not depend on `settings.steps`, so an extended run equals an uninterrupted one."""
    warmup_fraction = min(1.0, step / (settings.warmup_steps + 1))
    decay_fraction = min(1.0, step / settings.decay_steps) if settings.decay_steps else 0.0
    return settings.learning_rate * min(warmup_fraction, 1 - (1 - FINAL_LEARNING_RATE_RATIO) * decay_fraction)


class TrainingLoop:
    """For every step of `iterate_steps`, the caller updates the weights and then calls `finish_step`.

    A caller that evaluates uses its parts instead: `record_update`, `log_metrics` and `save_checkpoint_if_due`.
    """

    def __init__(
        self,
        trainer: Trainer,
        output_directory: Path,
        settings: TrainSettings,
        trackers: Sequence[MetricsTracker],
        advance_progress: ProgressCallback,
        received_signals: Sequence[int],
    ) -> None:
        self._trainer = trainer
        self._metrics_file = output_directory / METRICS_FILE
        self._settings = settings
        self._trackers = trackers
        self._advance_progress = advance_progress
        self._received_signals = received_signals
        self._checkpoints = CheckpointManager(output_directory)
        self.history = RunHistory(output_directory, settings)
        self.step = self._checkpoints.step
        self._metrics: Row = self._checkpoints.pending_metrics or {}
        self.has_pending_metrics = bool(self._metrics)
        """Whether the update of `step` is done but its metrics are not logged yet, as after a failed evaluation."""
        self._start_time = time.perf_counter()
        self._initial_update_count: int | None = None
        """The trainer's update count at the start of `step`; None once the update is recorded."""
        self._nonfinite_step_count = 0
        self._should_stop = False

    def iterate_steps(self) -> Iterator[int]:
        """Yield the steps after the latest checkpoint, until `settings.steps` or an interrupt."""
        if self.has_pending_metrics:
            self.log_resumed_metrics({})
        while self.step < self._settings.steps and not self._should_stop:
            self.step += 1
            self._start_time = time.perf_counter()
            self._initial_update_count = self._trainer.update_count
            yield self.step
            names = [name for name in _PROGRESS_METRICS if self._metrics.get(name) is not None]
            self._advance_progress("  ".join(f"{name} {self._metrics[name]:.3f}" for name in names))

    @property
    def learning_rate(self) -> float:
        return compute_learning_rate(self.step, self._settings) * self.history.learning_rate_factor

    def save_starting_model(self) -> None:
        """Replace that of an earlier attempt, which may have had other settings."""
        self._checkpoints.prune(self._settings.keep_checkpoints, self._trainer)
        self._checkpoints.save(self._trainer, 0)

    def roll_back_if_collapsed(self, metrics: Row) -> Row:
        """Call before `record_update`, with the returned metrics. Steps continue to count, so the logs stay whole."""
        if not (collapse := self.history.find_collapse(metrics | {"step": self.step})):
            return {}
        step = self.history.select_restore_step(collapse, self._checkpoints.saved_steps)
        logger.warning(
            f"Step {self.step}: {collapse.description}, so the run returns to the weights of step {step}, "
            "at half the learning rate"
        )
        self._trainer.restore_checkpoint(self._checkpoints.get_directory(step))
        return {"rollback_step": step}

    def finish_step(self, metrics: Row) -> None:
        self.record_update(metrics)
        self.log_metrics({})
        self.save_checkpoint_if_due()

    def record_update(self, metrics: Row) -> None:
        """Check `grad_norm`, and store `metrics` until `log_metrics`."""
        is_finite = isfinite(metrics["grad_norm"] or 0)
        self._nonfinite_step_count = 0 if is_finite else self._nonfinite_step_count + 1
        if self._nonfinite_step_count >= MAX_NONFINITE_STEPS:
            raise RunError(
                f"the gradient was not finite in {self._nonfinite_step_count} consecutive steps; lower `learning_rate`"
            )
        if not is_finite:
            logger.warning(f"Step {self.step}: the gradient was not finite, so the update was skipped")
        end_time = time.perf_counter()
        self._metrics = {
            "step": self.step,
            "seconds": end_time - self._start_time,
            "learning_rate": self.learning_rate,
            **{name: value if isfinite(value or 0) else None for name, value in metrics.items()},
            "skipped_updates": int(not is_finite),
        }
        self._start_time = end_time
        self._initial_update_count = None
        self.has_pending_metrics = True

    def log_metrics(self, evaluation_metrics: Row) -> None:
        """Log the step's row. Its `seconds` includes the time since `record_update`, which is the evaluation."""
        self._metrics |= evaluation_metrics
        self._metrics["seconds"] += time.perf_counter() - self._start_time
        scalars = {
            name: value for name, value in self._metrics.items() if isinstance(value, int | float) and name != "step"
        }
        for tracker in self._trackers:
            tracker(self.step, scalars)
        append_rows(self._metrics_file, [self._metrics])
        self.history.add_row(self._metrics)
        self.has_pending_metrics = False

    def log_resumed_metrics(self, evaluation_metrics: Row) -> None:
        """Log the pending metrics that were loaded from the latest checkpoint, and remove them from it."""
        self.log_metrics(evaluation_metrics)
        self._checkpoints.clear_pending_metrics()

    def save_checkpoint_if_due(self) -> None:
        self._should_stop = bool(self._received_signals)
        is_due = self.step % self._settings.checkpoint_every == 0 or self.step == self._settings.steps
        if is_due or self._should_stop or self.step in self.history.list_required_steps(is_training=True):
            self._save_checkpoint(self.step)

    def save_checkpoint_after_error(self, error: Exception) -> None:
        """Save a checkpoint if the weights are those of a completed step."""
        if self.has_pending_metrics:
            step, pending_metrics = self.step, self._metrics
        elif self._trainer.update_count == self._initial_update_count:
            step, pending_metrics = self.step - 1, None
        else:
            return
        # After an unexpected error the other ranks may be inside a collective, and a save would deadlock.
        if self._checkpoints.step < step and (isinstance(error, RunError | InputError) or get_world_size() == 1):
            with suppress(RunError, OSError):
                self._save_checkpoint(step, pending_metrics)
                logger.warning(f"Stopping with a checkpoint after step {step}; run the same command to resume")

    def _save_checkpoint(self, step: int, pending_metrics: Row | None = None) -> None:
        self._checkpoints.save(self._trainer, step, pending_metrics)
        required_steps = self.history.list_required_steps(is_training=step < self._settings.steps)
        self._checkpoints.prune(self._settings.keep_checkpoints, self._trainer, required_steps)


@contextmanager
def open_training_loop(
    label: str, trainer: Trainer, output_directory: Path, settings: TrainSettings
) -> Iterator[TrainingLoop]:
    """Inside the block, an interrupt is deferred to the end of the step, and an exception saves a checkpoint."""
    checkpoints = CheckpointManager(output_directory)
    first_unlogged_step = checkpoints.step if checkpoints.pending_metrics else checkpoints.step + 1
    with (
        defer_interrupt() as received_signals,
        track_progress(label, settings.steps, checkpoints.step) as advance_progress,
        open_trackers(output_directory, settings, first_unlogged_step) as trackers,
    ):
        loop = TrainingLoop(trainer, output_directory, settings, trackers, advance_progress, received_signals)
        try:
            yield loop
        except Exception as error:
            loop.save_checkpoint_after_error(error)
            raise
