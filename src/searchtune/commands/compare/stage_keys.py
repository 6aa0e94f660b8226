"""Cache keys for stages, computed from their settings, the source code and the contents (not paths) of their inputs."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from searchtune.commands.index import fingerprint_sources
from searchtune.commands.recipe.parsing import FILE_KEYS, FILE_OR_NAME_KEYS, MODEL_KEYS, PLUGIN_KEYS, replace_strings
from searchtune.commands.recipe.stages import StageRunner
from searchtune.models.client import match_endpoint_model
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.preference import is_http_url
from searchtune.types import Row
from searchtune.utils.files import PathLike, compute_file_fingerprint, compute_fingerprint
from searchtune.utils.plugins import load_plugin

PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PRESENTATION_PACKAGES = ("cli", "report", "serve")
_NUMERIC_LIBRARIES = ("torch", "transformers", "peft", "tantivy")
# Settings that do not affect a stage's result.
_IGNORED_KEYS = (
    "checkpoint_every",
    "keep_checkpoints",
    "rollouts_mb",
    "runtime.trackers",
    "grading.ledger",
    "grading.spending_cap",
)
# RL settings that do not affect the reference rollouts.
_REFERENCE_IGNORED_KEYS = (
    "reward",
    "loss",
    "learning_rate",
    "warmup_steps",
    "decay_steps",
    "max_grad_norm",
    "sampler_bits",
    "max_staleness",
)


def compute_code_digest() -> str:
    """Hash the source files and library versions that can affect a stage's result."""
    files = (path for suffix in ("py", "jinja", "toml") for path in PACKAGE_DIRECTORY.rglob(f"*.{suffix}"))
    relative_paths = sorted(path.relative_to(PACKAGE_DIRECTORY) for path in files)
    source_digests = [
        (path.as_posix(), compute_file_fingerprint(PACKAGE_DIRECTORY / path))
        for path in relative_paths
        if path.parts[0] not in _PRESENTATION_PACKAGES
    ]
    return compute_fingerprint([source_digests, list(map(version, _NUMERIC_LIBRARIES))])


def compute_reference_key(rl_inputs: Row) -> str:
    """Return a key that is equal for RL stages with identical reference rollouts."""
    rl_values = {key: value for key, value in rl_inputs["rl"].items() if key not in _REFERENCE_IGNORED_KEYS}
    return compute_fingerprint(rl_inputs | {"rl": rl_values})


def is_local_model(model: str) -> bool:
    return not (match_endpoint_model(model) or is_http_url(model))


class StageHasher:
    """Reduces the inputs of a stage to settings and content digests. File digests are memoized."""

    def __init__(self) -> None:
        self._file_digests: dict[Path, str] = {}

    def describe_inputs(self, stage: str, runner: StageRunner) -> Row:
        """`stage` is any stage except `eval`. All earlier stages must have finished."""
        plan, paths, recipe = runner.plan, runner.paths, runner.plan.recipe
        if stage == "world":
            return {"world": plan.world and plan.world.cache_key}
        if stage == "index":
            passages_digest = fingerprint_sources(paths.passage_files, recipe.index)
            return {"passages": passages_digest} | self.normalize_settings({stage: recipe.index.dump_all()})
        if stage == "synth":
            tables = {name: getattr(recipe, name).dump_all() for name in ("synth", "runtime", "grading")}
            tables |= {"seed": recipe.seed, "agent": plan.agent.dump_all(), "own_tests": bool(recipe.data.test)}
            return {"search": paths.get_search().name} | self.normalize_settings(tables)

        settings = getattr(plan, stage)
        stage_values = settings.dump_all()
        values: Row = {stage: stage_values, "agent": stage_values.pop("agent")}
        input_files: list[PathLike | None]
        if stage == "demos":
            values["holdout"] = 0 if paths.validation_file else plan.rl.holdout
            values["world"] = recipe.world and [recipe.seed, recipe.world.dump_all()]
            input_files = [paths.train_file]
        elif stage == "sft":
            # Agent settings recorded in the user's conversations apply only to keys that are not set explicitly.
            values["set"] = recipe.data.conversations and sorted(plan.agent.dump_explicit())
            values["model"] = recipe.model
            input_files = [paths.conversations_file]
        elif stage == "rubrics":
            values["model"] = str(paths.rl_initial_model)
            input_files = [recipe.data.prompts]
        elif stage == "preference":
            values["model"] = plan.preference_base_model
            input_files = [paths.pairs_file]
        else:
            stage_values |= paths.preference_override
            values |= {"model": str(paths.rl_initial_model), "data": {"rl_search": recipe.data.rl_search}}
            rubric_tasks_file = paths.rubric_tasks_file if "rubrics" in plan.stages else None
            input_files = [paths.train_file, paths.validation_file, rubric_tasks_file]
        if stage not in ("sft", "preference"):
            values["search"] = paths.get_search().name
        values = self.normalize_settings(values, settings.runtime.needs_weights)
        return values | {"files": [path and self.hash_path(path) for path in input_files]}

    def normalize_settings(self, values: Row, needs_weights: bool = True) -> Row:
        """Remove ignored keys from the recipe tables in `values`, and replace paths with content digests, in place."""
        for table in (values, *values.values()):
            for key in _IGNORED_KEYS:
                _remove_dotted_key(table, key)
        replace_strings(values, (*FILE_KEYS, *FILE_OR_NAME_KEYS), self.hash_path)
        replace_strings(values, MODEL_KEYS, lambda model: self.hash_model(model, needs_weights))
        replace_strings(values, PLUGIN_KEYS, _get_plugin_version)
        return values

    def hash_model(self, model: PathLike, needs_weights: bool = True) -> str:
        """Hash the weights, chat template and saved settings. A remote model is identified by its name."""
        if not is_local_model(str(model)):
            return str(model)
        directory = ModelDirectory.find(model, needs_weights, allow_preference=True)
        config_files = sorted(path for suffix in ("json", "jinja") for path in directory.path.glob(f"*.{suffix}"))
        config_digests = map(self.hash_path, config_files)
        return compute_fingerprint(
            [directory.compute_fingerprint(), directory.get_base().compute_fingerprint(), *config_digests]
        )

    def hash_path(self, name: PathLike) -> str:
        """Hash a file or a directory. Any other `name` is a hub id, and is returned unchanged."""
        path = Path(name)
        if not path.exists():
            return str(name)
        if path.is_dir():
            files = sorted(child for child in path.rglob("*") if child.is_file())
            return compute_fingerprint([(file.relative_to(path).as_posix(), self.hash_path(file)) for file in files])
        if path not in self._file_digests:
            self._file_digests[path] = compute_file_fingerprint(path)
        return self._file_digests[path]


def _get_plugin_version(spec: str) -> str:
    if ":" not in spec:  # a built-in name
        return spec
    plugin = load_plugin(spec)
    return f"{plugin.name} {plugin.version}"


def _remove_dotted_key(table: Any, key: str) -> None:
    if not isinstance(table, dict):
        return
    name, _, nested_key = key.partition(".")
    if nested_key:
        _remove_dotted_key(table.get(name), nested_key)
    else:
        table.pop(name, None)
