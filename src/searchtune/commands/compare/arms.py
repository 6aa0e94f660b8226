"""Parses the arms of a comparison, which are variants of one recipe, from its `[compare]` table and `--vary`."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from searchtune.commands.recipe.parsing import (
    MODEL_KEYS,
    apply_overrides,
    merge_tables,
    parse_recipe,
    parse_value,
    read_tables,
    replace_strings,
    resolve_paths,
)
from searchtune.settings.comparison import CompareSettings
from searchtune.settings.recipe import Recipe
from searchtune.types import Row
from searchtune.utils.errors import InputError

ARM_REFERENCE_PREFIX = "@"


@dataclass(frozen=True)
class Arm:
    name: str
    source: str
    """The prefix of this arm's error messages."""
    values: Row
    """The complete recipe, before validation."""
    overrides: Row
    """The settings specific to this arm, as the user wrote them."""

    def build_recipe(self, seed_offset: int, resolve_model: Callable[[str], str]) -> Recipe:
        """`resolve_model` is applied to every model name in the settings."""
        values = deepcopy(self.values)
        replace_strings(values, MODEL_KEYS, resolve_model)
        base_seed = parse_recipe(values, self.source).seed
        values.get("sft", {}).pop("rag_baseline", None)  # only the final model is evaluated
        return parse_recipe(values | {"seed": base_seed + seed_offset}, self.source)


def read_arms(
    path: Path, variations: Mapping[str, Sequence[Any]], seed_count: int | None, overrides: Mapping[str, Any]
) -> tuple[list[Arm], int]:
    """Return the Cartesian product of the file's arms and `variations`, and the number of seeds."""
    values, compare_table = read_tables(path)
    if not isinstance(compare_table, dict):
        raise InputError(f"{path}: `compare` must be a table")
    if seed_count is not None:
        compare_table["seeds"] = seed_count
    settings = CompareSettings.parse(compare_table, f"{path}, [compare]")
    shared_values = apply_overrides(values, overrides, str(path))
    for key, options in variations.items():
        if isinstance(options, str) or not options:
            raise InputError(f"`vary`: {key} needs a list of values")

    arms: dict[str, Arm] = {}
    for (title, arm_table), *combination in product((settings.arms or {"": {}}).items(), *variations.values()):
        varied_values = dict(zip(variations, combination, strict=True))
        assignments = [f"{key}={_format_value(value)}" for key, value in varied_values.items()]
        name = ", ".join([title, *assignments] if title else assignments)
        source = f"{path}, arm `{name}`"
        if name in arms:
            raise InputError(f"{source}: is listed twice")
        if "seed" in arm_table | varied_values:
            raise InputError(f"{source}: arms are paired by seed, so none may set `seed`")
        resolved_table = deepcopy(arm_table)
        resolve_paths(resolved_table, path.parent, source)
        arm_overrides = json.loads(json.dumps(arm_table | varied_values, default=str))
        arm_values = apply_overrides(merge_tables(shared_values, resolved_table), varied_values, source)
        arms[name] = Arm(name, source, arm_values, arm_overrides)
    if len(arms) < 2:
        raise InputError(f"{path}: a comparison needs two arms or more, from --vary KEY=A,B or [compare.arms.NAME]")
    return list(arms.values()), settings.seeds


def resolve_arm_reference(reference: str, earlier_models: Mapping[str, Mapping[str, str]], source: str) -> str:
    """Resolve `@ARM` to that arm's final model, and `@ARM/STAGE` to the model of one stage.

    `earlier_models` maps arm name to stage to model, with the final model last.
    """
    target = reference.removeprefix(ARM_REFERENCE_PREFIX)
    if target in earlier_models:
        return list(earlier_models[target].values())[-1]
    arm_name, _, stage = target.rpartition("/")
    if arm_name not in earlier_models:
        choices = "; ".join(earlier_models) or "there is none"
        raise InputError(f"{source}: {reference} must name an arm before this one: {choices}")
    models = earlier_models[arm_name]
    if stage not in models:
        raise InputError(f"{source}: {reference} must end in one of that arm's models: {', '.join(models)}")
    return models[stage]


def parse_variations(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Parse `KEY=A,B` strings. Each value is TOML, or else a plain string."""
    variations: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values_text = (part.strip() for part in text.partition("="))
        if not (key and values_text):
            raise InputError(f"--vary {text}: expected KEY=A,B")
        if key in variations:
            raise InputError(f"--vary {key}: is repeated; list all its values in one flag")
        values = parse_value(f"[{values_text}]")
        if not isinstance(values, list):
            values = [parse_value(value.strip()) for value in values_text.split(",")]
        variations[key] = values
    return variations


def _format_value(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)
