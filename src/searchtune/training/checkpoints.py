"""Saving, pruning and resuming from checkpoints: model directories with the optimizer state and each log's length."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from searchtune.models.directory import ModelDirectory
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import check_format_version, remove_atomically, remove_path, write_atomically, write_text

if TYPE_CHECKING:
    from searchtune.training.protocol import Trainer

FORMAT_VERSION = 3
METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"
OPTIMIZER_DIRECTORY = "optimizer"
MODEL_STEP_FILE = "step.json"
_STATE_FILE = "trainer_state.json"
_LOG_FILES = (METRICS_FILE, ROLLOUTS_FILE)


class CheckpointManager:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._checkpoints_directory = output_directory / "checkpoints"

    @property
    def step(self) -> int:
        """The step of the latest checkpoint, or 0 if there is none."""
        return int(self._read_state()["step"])

    @property
    def latest_checkpoint(self) -> ModelDirectory | None:
        directories = self._list_checkpoints()
        return ModelDirectory(directories[-1]) if directories else None

    @property
    def pending_metrics(self) -> Row | None:
        """The latest step's metrics, if its evaluation failed. They are logged after the evaluation is rerun."""
        return self._read_state().get("pending_metrics")

    @property
    def saved_steps(self) -> list[int]:
        """Step 0 is the starting model, which RL saves for rollbacks. A run never resumes from it."""
        steps = [int(directory.name.removeprefix("step-")) for directory in self._list_checkpoints()]
        return [0, *steps] if self.get_directory(0).exists() else steps

    def list_published_steps(self) -> list[int]:
        """Return the step that `model/` holds, if it is known."""
        path = self._output_directory / "model" / MODEL_STEP_FILE
        return [json.loads(path.read_bytes())["step"]] if path.exists() else []

    def get_directory(self, step: int) -> Path:
        return self._checkpoints_directory / (f"step-{step:06d}" if step else "start")

    def clear_pending_metrics(self) -> None:
        write_text(self._list_checkpoints()[-1] / _STATE_FILE, self._serialize_state(self.step))

    def truncate_logs(self) -> None:
        """Truncate the logs to their length at the latest checkpoint, since the later steps will be rerun."""
        self._remove_temporary_files()
        for name in _LOG_FILES:
            with (self._output_directory / name).open("ab") as log_file:
                log_file.truncate(min(self._read_state()["log_bytes"][name], log_file.tell()))

    def save(self, trainer: "Trainer", step: int, pending_metrics: Row | None = None) -> None:
        state = self._serialize_state(step, pending_metrics)
        with write_atomically(self.get_directory(step)) as temporary_directory:
            trainer.save_checkpoint(temporary_directory, include_optimizer=step > 0)
            trained_questions = ModelDirectory(self._output_directory).load_trained_questions()
            ModelDirectory(temporary_directory).save_trained_questions(trained_questions)
            (temporary_directory / _STATE_FILE).write_text(state)

    def prune(self, keep_count: int, trainer: "Trainer | None" = None, required_steps: Collection[int] = ()) -> None:
        """Keep the latest `keep_count` checkpoints and `required_steps`. Deleting one at Tinker needs `trainer`."""
        self._remove_temporary_files()
        kept_steps = {*[step for step in self.saved_steps if step][-keep_count:], *required_steps}
        for directory in (self.get_directory(step) for step in self.saved_steps if step not in kept_steps):
            if ModelDirectory(directory).tinker_checkpoint:
                # The directory is the only record of the remote weights, and `model/` may refer to the same ones.
                if not trainer or _has_same_weights(directory, self._output_directory / "model"):
                    continue
                trainer.delete_remote_checkpoint(directory)
            remove_atomically(directory)

    def publish_model(self, step: int) -> None:
        """Copy the model of the checkpoint at `step` to `model/`, unless that already has the same weights."""
        source = self.get_directory(step)
        target = self._output_directory / "model"
        if source.exists() and not _has_same_weights(source, target):
            with write_atomically(target) as temporary_directory:
                shutil.copytree(
                    source, temporary_directory, ignore=shutil.ignore_patterns(_STATE_FILE, OPTIMIZER_DIRECTORY)
                )
                (temporary_directory / MODEL_STEP_FILE).write_text(json.dumps({"step": step}))

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self._checkpoints_directory.glob("step-" + "[0-9]" * 6))

    def _remove_temporary_files(self) -> None:
        for path in self._checkpoints_directory.glob(".*"):
            remove_path(path)

    def _serialize_state(self, step: int, pending_metrics: Row | None = None) -> str:
        log_bytes = {}
        for name in _LOG_FILES:
            with (self._output_directory / name).open("ab") as log_file:
                os.fsync(log_file.fileno())
                log_bytes[name] = log_file.tell()
        state: Row = {"format_version": FORMAT_VERSION, "step": step, "log_bytes": log_bytes}
        if pending_metrics:
            state["pending_metrics"] = pending_metrics
        return json.dumps(state)

    def _read_state(self) -> Row:
        checkpoint = self.latest_checkpoint
        if not checkpoint:
            return {"step": 0, "log_bytes": dict.fromkeys(_LOG_FILES, 0)}
        state_file = checkpoint.path / _STATE_FILE
        try:
            state: Row = dict(json.loads(state_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise InputError(
                f"{checkpoint.path}: is corrupt; delete it to resume from the previous checkpoint"
            ) from None
        hint = f"start a new run from its weights with --model {checkpoint.path} and a new --out"
        check_format_version(state_file, state, FORMAT_VERSION, hint)
        return state


def _has_same_weights(first: Path, second: Path) -> bool:
    """Compares file sizes and modification times, which `copytree` preserves."""

    def list_file_stats(directory: Path) -> set[tuple[str, int, int]]:
        return {(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in directory.glob("*.safetensors")}

    return (
        list_file_stats(first) == list_file_stats(second)
        and ModelDirectory(first).tinker_checkpoint == ModelDirectory(second).tinker_checkpoint
    )
