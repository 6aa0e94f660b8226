"""Loads the task sets of an evaluation, with the field values that its breakdowns group by."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from searchtune.data.decontamination import is_trained_on
from searchtune.data.tasks import read_questions
from searchtune.evals.benchmarks import expand_benchmark_group, get_download_hint, resolve_benchmark_source
from searchtune.types import Row, Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.readers.cells import decode_cell
from searchtune.utils.readers.rows import normalize_field_name

MAX_BREAKDOWN_VALUES = 200
MISSING_VALUE = "(none)"


@dataclass(frozen=True, eq=False)
class TaskSet:
    name: str
    key: str
    """The fingerprint of all tasks in the source, before any limit."""
    tasks: list[Task]
    breakdown_values: dict[str, dict[str, list[str]]]
    """Breakdown field -> task id -> values."""
    excluded_count: int = 0
    """The number of tasks excluded because a model was trained on them."""

    def exclude_trained(self, trained_keys: Collection[str]) -> "TaskSet":
        unseen_tasks = [task for task in self.tasks if not is_trained_on(task, trained_keys)]
        if not unseen_tasks:
            raise InputError(
                f"{self.name}: a model was trained on all {len(self.tasks):,} of these questions; "
                "use other tasks, or set `keep_trained`"
            )
        return replace(self, tasks=unseen_tasks, excluded_count=len(self.tasks) - len(unseen_tasks))


def read_task_sets(specs: Sequence[str], limit: int | None = None, by: Sequence[str] = ()) -> list[TaskSet]:
    """`specs` are file paths, `hf:` dataset names or benchmark names. `by` lists the breakdown fields."""
    sets_by_key: dict[str, TaskSet] = {}
    sources = {name: resolve_benchmark_source(name) for spec in specs for name in expand_benchmark_group(spec)}
    for name, source in sources.items():
        try:
            tasks = read_questions(source)
        except InputError as error:
            hint = get_download_hint(name)
            raise (InputError(f"{error}. {hint}") if hint else error) from None
        key = compute_fingerprint(tasks)
        tasks = tasks[:limit]
        sets_by_key.setdefault(key, TaskSet(name, key, tasks, _collect_breakdown_values(name, tasks, by)))
    task_sets = list(sets_by_key.values())
    for field in by:
        if not any(field in task_set.breakdown_values for task_set in task_sets):
            available = {name for task_set in task_sets for task in task_set.tasks for name in _get_task_fields(task)}
            raise InputError(f"`by`: no task has the field `{field}`; available fields: {', '.join(sorted(available))}")
    return task_sets


def _collect_breakdown_values(
    set_name: str, tasks: Sequence[Task], fields: Sequence[str]
) -> dict[str, dict[str, list[str]]]:
    """Fields that no task has are omitted."""
    breakdowns = {}
    for field in fields:
        values_by_task = {task.id: _get_field_values(task, field) for task in tasks}
        if len({value for values in values_by_task.values() for value in values}) > MAX_BREAKDOWN_VALUES:
            raise InputError(f"{set_name}: `{field}` has over {MAX_BREAKDOWN_VALUES} values, too many for a breakdown")
        if any(values != [MISSING_VALUE] for values in values_by_task.values()):
            breakdowns[field] = values_by_task
    return breakdowns


def _get_task_fields(task: Task) -> Row:
    """Includes the fields of nested objects, such as `metadata`."""
    nested_fields: Row = {}
    for cell in map(decode_cell, task.extra.values()):
        if isinstance(cell, dict):
            nested_fields |= cell
    fields = nested_fields | task.extra | {"answerable": task.answerable}
    return {normalize_field_name(name): value for name, value in fields.items()}


def _get_field_values(task: Task, field: str) -> list[str]:
    cell = decode_cell(_get_task_fields(task).get(normalize_field_name(field)))
    if isinstance(cell, str):
        cell = cell.split(" | ")  # the separator of reasoning types in FRAMES
    values = cell if isinstance(cell, list) else [cell]
    return list(dict.fromkeys(str(value).strip() for value in values if value not in (None, ""))) or [MISSING_VALUE]
