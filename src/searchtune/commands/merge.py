"""The `merge` command: combines the weights of several models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from searchtune.commands.export import create_output_directory, require_local_weights
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.merging import MergeSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike


def merge(models: Sequence[PathLike], out: PathLike, **settings: Any) -> Path:
    """Merge models or adapters into one model directory. `settings` are the fields of `MergeSettings`."""
    merge_settings = MergeSettings.parse(settings)
    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise InputError("a merge needs at least two models")
    weight_count = len(merge_settings.weights)
    if weight_count not in (0, len(models)):
        raise InputError(f"`weights` needs one number for each of the {len(models)} models, not {weight_count}")
    model_directories = [_find_local_model(model) for model in models]
    base_directory = _find_local_model(merge_settings.base) if merge_settings.base else None
    agent_settings = _merge_agent_settings(model_directories, merge_settings.agent.dump_explicit())
    question_keys = {
        key
        for directory in (*model_directories, base_directory)
        if directory
        for key in directory.load_trained_questions()
    }
    with create_output_directory(out) as staging_directory:
        from searchtune.models.merging import merge_models

        merge_models(model_directories, base_directory, agent_settings, staging_directory, merge_settings)
        ModelDirectory(staging_directory).save_trained_questions(question_keys)
    return Path(out)


def _find_local_model(model: PathLike) -> ModelDirectory:
    model_directory = ModelDirectory.find(model)
    require_local_weights(model_directory, model)
    return model_directory


def _merge_agent_settings(model_directories: Sequence[ModelDirectory], overrides: Row) -> AgentSettings:
    """Require the saved agent settings to agree, apart from `overrides`. Models that saved none are ignored."""
    saved_settings = [
        (directory.name, directory.load_agent_settings().dump_all() | overrides)
        for directory in model_directories
        if "agent" in directory.metadata
    ]
    if not saved_settings:
        return AgentSettings.parse(overrides)
    first_name, first_values = saved_settings[0]
    for other_name, other_values in saved_settings[1:]:
        for key, value in first_values.items():
            if value != other_values[key]:
                raise InputError(
                    f"`agent.{key}` is {value!r:.80} in {first_name} and {other_values[key]!r:.80} in {other_name}; "
                    f"set the merged model's value with --agent.{key.replace('_', '-')}"
                )
    return AgentSettings.parse(first_values)
