"""The `quickstart` command: runs a built-in recipe on a generated corpus."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from searchtune.commands.launch import distributed_command
from searchtune.commands.recipe.parsing import apply_overrides, parse_recipe
from searchtune.commands.recipe.run import run_recipe
from searchtune.types import Row
from searchtune.utils.files import PathLike


@distributed_command
def quickstart(out: PathLike, seed: int = 0, overrides: Mapping[str, Any] | None = None, full: bool = False) -> Row:
    """Generate a fictional corpus and run a recipe on it. `full` adds a preference model and rubric tasks."""
    file_name = "quickstart-full.toml" if full else "quickstart.toml"
    text = (files("searchtune.commands.recipe") / file_name).read_text(encoding="utf-8")
    values = apply_overrides(tomllib.loads(text) | {"seed": seed}, overrides or {}, "quickstart")
    return run_recipe(parse_recipe(values, "quickstart"), Path(out))
