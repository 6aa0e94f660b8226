"""The output directory of a training command: resume checks, locking, publishing the model and the report."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from searchtune.commands.launch import check_runtime_support
from searchtune.data.decontamination import list_trained_keys
from searchtune.models.directory import ModelDirectory
from searchtune.report.page import write_report
from searchtune.settings.training import TrainSettings
from searchtune.training.checkpoints import METRICS_FILE, CheckpointManager
from searchtune.training.history import RunHistory
from searchtune.types import Message, Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import read_log
from searchtune.utils.logging import logger
from searchtune.utils.run_directory import open_run_directory

# Config keys that may differ on resume. Inputs are identified by content fingerprints, so their paths are among them.
MUTABLE_CONFIG_KEYS = (
    "steps",
    "checkpoint_every",
    "keep_checkpoints",
    "eval_every",
    "keep_best",
    "max_rollbacks",
    "rollouts_mb",
    "rag_baseline",
    "runtime",
    "agent.call_seconds",
    "inputs",
    "grading",
    "preference_model",
    "distill.teacher",
    "distill.teachers",
    "reward.functions",
    "agent.tools",
)
_MUTABLE_BEFORE_FIRST_STEP = ("fingerprints.grader", "fingerprints.reward_functions", "fingerprints.tools")


@dataclass(frozen=True)
class TrainingStage:
    output_directory: Path
    settings: TrainSettings
    needs_training: bool

    def publish_model(self) -> Path:
        """Copy the best or else the latest checkpoint's model to `model/`, and return that directory."""
        checkpoints = CheckpointManager(self.output_directory)
        if checkpoints.latest_checkpoint:
            history = RunHistory(self.output_directory, self.settings)
            # `model/` may be the only copy of its step, since users delete checkpoints.
            step = history.select_model_step({*checkpoints.saved_steps, *checkpoints.list_published_steps()})
            checkpoints.publish_model(step)
            checkpoints.prune(self.settings.keep_checkpoints, required_steps=[step])
            if step in history.scores:
                logger.info(history.describe_step(step))
        return self.output_directory / "model"


@contextmanager
def open_training_stage(
    config: Row,
    initial_model: ModelDirectory,
    output_directory: Path,
    settings: TrainSettings,
    implied_values: Row | None = None,
) -> Iterator[TrainingStage]:
    """Lock `output_directory` and check that the run can start or resume. Writes the report if the block succeeds."""
    checkpoints = CheckpointManager(output_directory)
    # Checkpoints are large, so users delete them after a stage has finished.
    has_deleted_checkpoints = (output_directory / "model").exists() and not checkpoints.latest_checkpoint
    completed_steps = len(read_log(output_directory / METRICS_FILE)) if has_deleted_checkpoints else checkpoints.step
    if completed_steps > settings.steps:
        raise InputError(
            f"{output_directory}: has already run {completed_steps} steps, more than `steps` = {settings.steps}"
        )
    if has_deleted_checkpoints and completed_steps < settings.steps:
        raise InputError(
            f"{output_directory}: contains a finished model but no checkpoint to resume from; choose another --out"
        )
    # `learner` is the only `runtime` setting that cannot change: Tinker and local checkpoints are incompatible.
    full_config = config | {"learner": settings.runtime.learner} | settings.dump_all()
    mutable_keys = MUTABLE_CONFIG_KEYS if completed_steps else MUTABLE_CONFIG_KEYS + _MUTABLE_BEFORE_FIRST_STEP
    non_default_values = settings.model_dump(exclude_defaults=True)
    with open_run_directory(output_directory, full_config, mutable_keys, non_default_values, implied_values):
        needs_training = completed_steps < settings.steps or bool(checkpoints.pending_metrics)
        if needs_training:
            check_runtime_support(initial_model, settings)
        else:
            logger.info(f"{output_directory} has finished its {settings.steps} steps")
        yield TrainingStage(output_directory, settings, needs_training)
        write_report(output_directory)


def record_trained_questions(
    initial_model: ModelDirectory, conversations: Iterable[list[Message]], output_directory: Path
) -> set[str]:
    """Save and return the keys of all trained questions, which `eval` excludes. Every checkpoint gets a copy."""
    keys = initial_model.load_trained_questions().union(*map(list_trained_keys, conversations))
    ModelDirectory(output_directory).save_trained_questions(keys)
    return keys
