"""The `data mix` command, and `trained_on`, which detects test questions in training data."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from searchtune.commands.import_data import add_origin
from searchtune.commands.output_file import get_ledger_path, validate_jsonl_path
from searchtune.data import quality
from searchtune.data.conversations import serialize_conversation
from searchtune.data.decontamination import find_overlapping_rows
from searchtune.data.importers.sources import DatasetReader, resolve_source_path
from searchtune.data.mixing import (
    DUPLICATE_DROP_REASON,
    MixRow,
    RowPool,
    allocate_row_counts,
    drop_contaminated_rows,
    drop_duplicates,
    has_canary,
)
from searchtune.data.tasks import read_tasks, serialize_task
from searchtune.models.client import Client, Services
from searchtune.settings.importing import DatasetKind, MixSettings, ReadSettings
from searchtune.types import Row, Task
from searchtune.utils.errors import InputError, RunError, ServiceError
from searchtune.utils.files import PathLike, Paths, lock_path, to_path_sequence, write_new_rows
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger, run_with_progress
from searchtune.utils.run_directory import read_toml
from searchtune.utils.seeds import create_rng

# Drop reasons in the funnel.
JUDGE_FAILED = "that the judge failed on"
NOT_SAMPLED = "not drawn"


def mix(sources: Paths, out: PathLike, weights: Sequence[float] = (), **settings: Any) -> Row:
    """Mix files or hub datasets of tasks, or of conversations. One source may be a TOML recipe that lists more.

    `weights` has one value per set, in order. `settings` are the fields of `MixSettings`. Returns the `kind` of rows,
    the overall `funnel`, a funnel for each of the `sets`, and the judge's `spending`.
    """
    mix_settings = _resolve_settings(sources, settings)
    output_file = validate_jsonl_path(out)
    services = judge = None
    if mix_settings.judge:
        services = Services(mix_settings, get_ledger_path(out), mix_settings.runtime)
        judge = services.client(mix_settings.judge)
    kind, pools = _read_pools(mix_settings, weights)
    _filter_pools(pools, mix_settings)
    size = len(_read_questions(_open_source(mix_settings.size_of))) if mix_settings.size_of else mix_settings.size

    with lock_path(output_file):
        if judge:
            _allocate_row_counts(pools, size)  # reject an infeasible `size` before any paid request
            _filter_with_judge(pools, judge, mix_settings.runtime.get_concurrency())
        for pool, row_count in zip(pools, _allocate_row_counts(pools, size), strict=True):
            shuffled_items = create_rng(mix_settings.seed, "mix", pool.name).sample(pool.rows, len(pool.rows))
            pool.drop_rows(shuffled_items[row_count:], NOT_SAMPLED)
        rows = [_serialize_item(item, pool) for pool in pools for item in pool.rows]
        create_rng(mix_settings.seed, "mix").shuffle(rows)
        write_new_rows({output_file: rows})
    summary = {
        "kind": kind,
        "funnel": _sum_funnels(pools).to_row(),
        "sets": {pool.name: pool.funnel.to_row() for pool in pools},
    }
    return summary | ({"spending": services.ledger.get_totals()} if services else {})


def trained_on(test: PathLike | Sequence[Task], training: Sequence[PathLike]) -> list[Task]:
    """Return the `test` tasks whose question occurs in any `training` file of tasks or conversations."""
    tasks = read_tasks(test) if isinstance(test, str | os.PathLike) else test
    return find_overlapping_rows(tasks, (item for source in training for item in _read_questions(_open_source(source))))


def _open_source(source: PathLike) -> DatasetReader:
    return DatasetReader(resolve_source_path(source), ReadSettings(open_ended=True))


def _read_questions(source: DatasetReader) -> list[MixRow]:
    """Read every row that contains a question, with or without an answer."""
    return _read_items(source, source.detect_kind(chat_logs="conversations"))


def _read_items(source: DatasetReader, kind: DatasetKind) -> list[MixRow]:
    items: list[MixRow] = list(source.iter_conversations() if kind == "conversations" else source.iter_tasks())
    if not items:
        raise InputError(f"{source.path}: no {kind}")
    return items


def _resolve_settings(sources: Paths, overrides: Row) -> MixSettings:
    """Apply `overrides` to the recipe's settings. They extend its `sets`, `exclude` and `include`."""
    values: Row = {}
    sets: Row = {}
    overrides = MixSettings.parse(overrides).dump_explicit()
    for source in to_path_sequence(sources):
        if Path(source).suffix.lower() != ".toml":
            source_sets = {_get_set_name(resolve_source_path(source)): {"source": str(source)}}
        elif values:
            raise InputError(f"{source}: only one recipe can be mixed at a time")
        else:
            values = _read_mix_recipe(Path(source))
            source_sets = values.get("sets", {})
        for name, set_values in source_sets.items():
            unique_name = f"{name}-{len(sets) + 1}" if name in sets else name
            sets[unique_name] = set_values
    if overrides.keys() & {"size", "size_of"}:
        values |= {"size": None, "size_of": None}
    for key, value in overrides.items():
        if isinstance(value, dict):
            values[key] = values.get(key, {}) | value
        elif key in ("exclude", "include"):
            values[key] = values.get(key, []) + value
        else:
            values[key] = value
    return MixSettings.parse(values | {"sets": sets | overrides.get("sets", {})})


def _read_mix_recipe(path: Path) -> Row:
    """Relative paths are resolved against the recipe's directory."""

    def resolve_source(source: str) -> str:
        return resolve_source_path(source, path.resolve().parent).as_posix()

    values = MixSettings.parse(read_toml(path), str(path)).dump_explicit()
    for set_values in values.get("sets", {}).values():
        set_values["source"] = resolve_source(set_values["source"])
    values["exclude"] = list(map(resolve_source, values.get("exclude", [])))
    if "size_of" in values:
        values["size_of"] = resolve_source(values["size_of"])
    return values


def _get_set_name(path: Path) -> str:
    if path.exists():
        return Path(path.name.removesuffix(".gz")).stem
    return path.name.partition(":")[0] or "set"


def _read_pools(settings: MixSettings, weight_overrides: Sequence[float]) -> tuple[DatasetKind, list[RowPool]]:
    if unknown_names := [name for name in settings.include if name not in settings.sets]:
        raise InputError(f"`include` names {unknown_names[0]!r}, but the sets are: {', '.join(settings.sets)}")
    sets = {
        name: set_settings
        for name, set_settings in settings.sets.items()
        if name in settings.include or not set_settings.only_if_named
    }
    if not sets:
        raise InputError("there is nothing to mix; pass files, hub datasets, or a recipe with `sets`")
    if not all(0 < weight < math.inf for weight in weight_overrides):
        raise InputError("each weight must be a number above 0")
    weights: Sequence[float | None] = weight_overrides or [set_settings.weight for set_settings in sets.values()]
    if len(weights) != len(sets) or (any(weights) and not all(weights)):
        raise InputError(f"pass one weight for each set, or none; the sets are: {', '.join(sets)}")
    sources = {
        name: DatasetReader(resolve_source_path(set_settings.source), set_settings)
        for name, set_settings in sets.items()
    }
    kinds = {name: settings.kind or source.detect_kind(chat_logs="conversations") for name, source in sources.items()}
    if set(kinds.values()) not in ({"tasks"}, {"conversations"}):
        details = ", ".join(f"`{name}` contains {set_kind}" for name, set_kind in kinds.items())
        raise InputError(f"a mix is all tasks or all conversations, but {details}; --kind tasks reads chats as tasks")
    kind = next(iter(kinds.values()))
    pools = [
        RowPool(name, source.name, _read_items(source, kind), source.funnel, weight)
        for (name, source), weight in zip(sources.items(), weights, strict=True)
    ]
    return kind, pools


def _filter_pools(pools: Sequence[RowPool], settings: MixSettings) -> None:
    """Drop rows with a canary, evaluation questions, rows that fail the quality rules, and duplicates."""
    for pool in pools:
        if pool.name not in settings.include:
            pool.drop_rows(list(filter(has_canary, pool.rows)), f"with a canary (--include {pool.name} takes them)")
        elif any(map(has_canary, pool.rows)):
            logger.warning(f"`{pool.name}` contains a canary string: its authors ask that no model be trained on it")
    for test_source in map(_open_source, settings.exclude):
        drop_contaminated_rows(pools, _read_questions(test_source), test_source.name)
    if settings.quality.enabled:
        for pool in pools:
            pool.filter_rows(lambda item: quality.get_heuristic_drop_reason(item, settings.quality))
    drop_duplicates(pools)


def _filter_with_judge(pools: Sequence[RowPool], judge: Client, concurrency: int) -> None:
    """Only answerable tasks with gold answers are judged."""
    tasks = [
        item for pool in pools for item in pool.rows if isinstance(item, Task) and item.answers and item.answerable
    ]
    error_counts: Counter[str] = Counter()

    async def get_drop_reason(task: Task) -> str | None:
        try:
            return await quality.review_task(task, judge)
        except ServiceError as error:
            error_counts[str(error)] += 1
            return JUDGE_FAILED

    judge.check_connection()
    reasons = run_with_progress("quality", get_drop_reason, tasks, concurrency)
    if tasks and error_counts.total() == len(tasks):
        [(message, _)] = error_counts.most_common(1)
        raise RunError(f"the judge returned no verdict ({message}); fix the cause, then rerun the command")
    reasons_by_identity = dict(zip(map(id, tasks), reasons, strict=True))
    for pool in pools:
        pool.filter_rows(lambda item: reasons_by_identity.get(id(item)))


def _allocate_row_counts(pools: Sequence[RowPool], size: int | None) -> list[int]:
    try:
        return allocate_row_counts(pools, size)
    except InputError as error:
        raise InputError("\n".join([str(error), *_sum_funnels(pools).format_lines()])) from None


def _sum_funnels(pools: Sequence[RowPool]) -> Funnel:
    """Drop reasons are listed in the order in which the filters run."""
    reasons = dict.fromkeys(reason for pool in pools for reason in pool.funnel.drop_counts)
    final_reasons = [
        *quality.HEURISTIC_DROP_REASONS,
        DUPLICATE_DROP_REASON,
        *quality.JUDGE_DROP_REASONS,
        JUDGE_FAILED,
        NOT_SAMPLED,
    ]
    total = Funnel([*(reason for reason in reasons if reason not in final_reasons), *final_reasons])
    for pool in pools:
        total.record_accepted(pool.funnel.accepted_count)
        for reason, count in pool.funnel.drop_counts.items():
            total.record_dropped(reason, count)
    return total


def _serialize_item(item: MixRow, pool: RowPool) -> Row:
    """Task ids are prefixed with the set's name, because ids can collide across sets."""
    row = (
        serialize_task(item) | {"id": f"{pool.name}/{item.id}"}
        if isinstance(item, Task)
        else serialize_conversation(item)
    )
    return add_origin(row | {"set": pool.name}, "data mix", pool.source)
