"""Parses recipe files: `extends`, `--set` overrides and relative paths."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from searchtune.settings.backend import PATH_KEYS
from searchtune.settings.recipe import Recipe
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.plugins import resolve_plugin_path
from searchtune.utils.readers.formats import HUB_PREFIX
from searchtune.utils.run_directory import read_toml

STAGE_TABLES = ("demos", "sft", "rubrics", "preference", "rl", "eval")
_GRADING_TABLES = ("grading", *(f"{stage}.grading" for stage in ("demos", "rubrics", "rl", "eval")))

# Dotted keys, grouped by what their values refer to.
FILE_KEYS = (
    "data.passages",
    "data.train",
    "data.validation",
    "data.conversations",
    "data.pairs",
    "data.prompts",
    "synth.seeds",
    "synth.examples",
    "demos.prompts",
    "demos.examples",
    "rubrics.constraints",
    *(f"search.{key}" for key in PATH_KEYS),
)
MODEL_KEYS = (
    "model",
    "synth.writer",
    "synth.solvers",
    "demos.model",
    "rubrics.model",
    "rubrics.policy",
    "preference.model",
    "rl.reference_model",
    "rl.preference_model",
    "rl.distill.teacher",
    "rl.distill.teachers",
    "eval.preference_model",
    *(f"{table}.judge" for table in _GRADING_TABLES),
)
FILE_OR_NAME_KEYS = ("data.search", "index.embedder", "index.reranker")
PLUGIN_KEYS = (
    "data.search",
    "data.rl_search",
    "search.provider",
    "agent.tools",
    "rl.reward.functions",
    *(f"{table}.grader" for table in _GRADING_TABLES),
)


def read_recipe(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    values, _ = read_tables(Path(recipe))
    return parse_recipe(apply_overrides(values, overrides or {}, str(recipe)), str(recipe))


def read_tables(path: Path, visited_paths: tuple[Path, ...] = ()) -> tuple[Row, Any]:
    """Return the file's settings merged over those that it `extends`, and its `[compare]` table (not inherited)."""
    values = read_toml(path)
    base_path = values.pop("extends", None)
    compare_table = values.pop("compare", {})
    resolve_paths(values, path.parent, str(path))
    if base_path is None:
        return values, compare_table
    if not isinstance(base_path, str) or "\0" in base_path:
        raise InputError(f"{path}: `extends` must be the path of one recipe")
    if path.resolve() in visited_paths:
        raise InputError(f"{path}: `extends` forms a cycle through this file")
    base_values, _ = read_tables(path.parent / Path(base_path).expanduser(), (*visited_paths, path.resolve()))
    return merge_tables(base_values, values), compare_table


def merge_tables(base: Row, overrides: Row) -> Row:
    """Return a deep copy of `base` with `overrides` merged in recursively."""
    result = deepcopy(base | overrides)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            result[name] = merge_tables(base[name], value)
    return result


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set {text}: expected KEY=VALUE")
    return key.strip(), parse_value(value)


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, falling back to a plain string."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text


def apply_overrides(values: Row, overrides: Mapping[str, Any], source: str) -> Row:
    """Return an updated copy of `values`. `overrides` has dotted keys, and paths relative to the working directory."""
    values = deepcopy(values)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        table = values
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{source}: cannot set `{key}`, because `{parent}` is not a table")
        table[name] = str(value) if isinstance(value, Path) else deepcopy(value)
    resolve_paths(values, Path(), source)
    return values


def parse_recipe(values: Row, source: str) -> Recipe:
    recipe = Recipe.parse(values, source)
    for stage in STAGE_TABLES:
        if stage != "preference" and "agent" in getattr(recipe, stage).model_fields_set:
            raise InputError(f"{source}: move `{stage}.agent` to `agent`; all stages must share one agent")
    return recipe


def resolve_paths(values: Row, base_directory: Path, source: str) -> None:
    """Make the paths in `values` absolute, in place. Relative paths start at `base_directory`."""

    def resolve_file(path: str) -> str:
        return path if path.startswith(HUB_PREFIX) else str((base_directory / Path(path).expanduser()).resolve())

    def resolve_if_exists(name: str) -> str:
        path = resolve_file(name)
        return path if Path(path).exists() else name

    def resolve_test_set(name: str) -> str:
        return resolve_file(name) if Path(name).suffix else resolve_if_exists(name)

    try:
        replace_strings(values, (*FILE_KEYS, *(f"{table}.ledger" for table in _GRADING_TABLES)), resolve_file)
        replace_strings(values, (*MODEL_KEYS, *FILE_OR_NAME_KEYS), resolve_if_exists)
        replace_strings(values, ["data.test"], resolve_test_set)
        replace_strings(values, PLUGIN_KEYS, lambda path: resolve_plugin_path(path, base_directory))
    except OSError as error:  # a path cannot be inspected, for example because it is too long
        raise InputError(f"{source}: {error.filename!s:.100}: {error.strerror}") from None


def replace_strings(values: Row, keys: Iterable[str], transform: Callable[[str], str]) -> None:
    """Apply `transform` in place to the strings under the dotted `keys`. Other types are left for validation."""

    def transform_value(value: Any) -> Any:
        if isinstance(value, list):
            return [transform_value(item) for item in value]
        if isinstance(value, dict):
            return {name: transform_value(item) for name, item in value.items()}
        return transform(str(value)) if isinstance(value, str | Path) else value

    for key in keys:
        *parents, name = key.split(".")
        table: Any = values
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if isinstance(table, dict) and name in table:
            table[name] = transform_value(table[name])
