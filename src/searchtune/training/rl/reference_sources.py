"""Finds and validates another run's reference rollouts, for `references_from`."""

from collections.abc import Sequence
from pathlib import Path

from searchtune.settings.agent import AgentSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.run_directory import CONFIG_FILE, read_config

REFERENCES_FILE = "references.jsonl"


def find_references_file(run_directories: Sequence[PathLike], config: Row) -> Path | None:
    """Return the first existing references file. Raises if a run's inputs differ from this run's `config`."""
    expected_inputs = _get_reference_inputs(config)
    files = []
    for directory in map(Path, run_directories):
        stage_directory = directory / "rl" if (directory / "rl" / CONFIG_FILE).exists() else directory
        source_config = read_config(stage_directory) if (stage_directory / CONFIG_FILE).exists() else {}
        if source_config.get("stage") != "rl":
            raise InputError(f"`references_from`: {directory} is not the output directory of an RL run")
        actual_inputs = _get_reference_inputs(source_config)
        if differing_names := [name for name, value in expected_inputs.items() if actual_inputs[name] != value]:
            raise InputError(f"`references_from`: {directory} differs from this run in {', '.join(differing_names)}")
        files.append(stage_directory / REFERENCES_FILE)
    return next(filter(Path.exists, files), None)


def _get_reference_inputs(config: Row) -> Row:
    """Return the inputs that determine the distribution of the references, by their name in error messages."""
    fingerprints = config["fingerprints"]
    agent = AgentSettings.parse(config["agent"]).model_dump()
    inputs = {name: fingerprints.get(name, "") for name in ("model", "tasks", "search", "tools")}
    inputs["reference_model"] = fingerprints.get("reference_model", config.get("reference_model"))
    inputs |= {name: config[name] for name in ("temperature", "references", "own_references")}
    inputs["group_size"] = config["group_size"] if config["own_references"] else None
    return inputs | {f"agent.{name}": value for name, value in agent.items() if name not in ("call_seconds", "tools")}
