"""A content-addressed cache of stage outputs, shared by arms, seeds and concurrent comparisons."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from searchtune.commands.compare.stage_keys import StageHasher, compute_code_digest, compute_reference_key
from searchtune.commands.recipe.stages import StageRunner
from searchtune.models.directory import ModelDirectory
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint, lock_path, remove_atomically, write_text
from searchtune.utils.logging import logger

FORMAT_VERSION = 1  # part of every key, so entries of other versions never match
INPUTS_FILE = "inputs.json"
FINISHED_MARKER = "finished"


class StageStore:
    def __init__(self, directory: Path) -> None:
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory}: --store must be a directory")
        self.directory = directory.resolve()
        self.hasher = StageHasher()
        self._code_digest = compute_code_digest()

    @contextmanager
    def open_entry(self, stage: str, inputs: Row) -> Iterator[Path]:
        """Lock the entry, blocking if necessary, and yield its directory. One lock per job rules out deadlock."""
        description = {"format_version": FORMAT_VERSION, "stage": stage, "inputs": inputs | {"code": self._code_digest}}
        entry_directory = self.directory / f"{stage}-{compute_fingerprint(description)}"
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_path(entry_directory))
            except InputError:
                logger.info(f"Waiting for another job to release {entry_directory}")
                stack.enter_context(lock_path(entry_directory, blocking=True))
            if not (entry_directory / INPUTS_FILE).exists():
                write_text(entry_directory / INPUTS_FILE, json.dumps(description, indent=2) + "\n")
            yield entry_directory

    def ensure_stage(self, stage: str, runner: StageRunner) -> None:
        """Point `runner.paths` at the entry for `stage`, and run or resume the stage unless it has finished."""
        with self.open_entry(stage, self.hasher.describe_inputs(stage, runner)) as entry_directory:
            runner.paths.stage_roots[stage] = entry_directory
            if (entry_directory / FINISHED_MARKER).exists():
                return
            logger.info(f"Running {stage} in {entry_directory}")
            if stage == "rl":
                runner.run_rl(self._find_reusable_references(entry_directory))
            else:
                runner.run_stage(stage)
            # Checkpoints are three times the model's size and are never resumed, because more steps change the key.
            # Tinker checkpoints stay: they are the only record of the hosted weights.
            if (
                stage in runner.plan.training_stages
                and not ModelDirectory(entry_directory / stage / "model").tinker_checkpoint
            ):
                remove_atomically(entry_directory / stage / "checkpoints")
            write_text(entry_directory / FINISHED_MARKER, "")

    def _find_reusable_references(self, entry_directory: Path) -> list[Path]:
        """Return the finished RL directories that have the same reference rollouts as `entry_directory`."""
        key = _read_reference_key(entry_directory)
        finished_entries = (marker.parent for marker in sorted(self.directory.glob(f"rl-*/{FINISHED_MARKER}")))
        return [entry / "rl" for entry in finished_entries if _read_reference_key(entry) == key]


def _read_reference_key(entry_directory: Path) -> str:
    return compute_reference_key(json.loads((entry_directory / INPUTS_FILE).read_bytes())["inputs"])
