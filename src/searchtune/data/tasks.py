"""Reads and serializes tasks, unlabelled questions and open-ended prompts, and splits off a holdout set."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from searchtune.data.conversation_log import is_log_row
from searchtune.data.importers.answers import pop_answers
from searchtune.data.importers.layouts import DEFAULT_RUBRIC_TEXT, convert_entries, make_open_ended, parse_language_code
from searchtune.data.importers.messages import drop_nulls, parse_messages, pop_history
from searchtune.rewards.graders.rubrics import validate_rubrics
from searchtune.types import Pair, Row, SearchResult, Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger
from searchtune.utils.readers.cells import decode_cell, decode_field, parse_boolean
from searchtune.utils.readers.formats import read_rows
from searchtune.utils.readers.lines import read_question_lines
from searchtune.utils.readers.rows import TableCell, coerce_text, pop_field
from searchtune.utils.text import compute_question_key

MAX_HOLDOUT = 256
DEFAULT_RUBRIC: Row = {"type": "judge", "text": DEFAULT_RUBRIC_TEXT}
_LABEL_HINT = "run `searchtune data label` to write their answers and rubrics"
_SERIALIZED_LIST_START = re.compile(r"[\[{]\s*[\"'{\u201c]")


@dataclass
class TaskReader:
    """Converts the rows of one source to tasks with unique ids."""

    language: str | None = None
    passages: dict[str, SearchResult] | None = None
    """If not None, collects the passages embedded in the rows, by id."""
    open_ended: bool = False
    """Whether a row without answers or rubrics gets `DEFAULT_RUBRIC` instead of raising an error."""
    funnel: Funnel = field(default_factory=Funnel)
    allow_unlabelled: bool = False
    """Whether a row without answers or rubrics is accepted as it is."""
    _id_counts: Counter[str] = field(default_factory=Counter)

    def parse_row(self, row: Row) -> list[Task]:
        has_explicit_id = pop_field(dict(row), "id") is not None
        tasks = []
        for entry in convert_entries(row, self.language):
            if self.open_ended:
                make_open_ended(entry.row, None)
            if not entry.drop_reason:
                with entry.prefix_errors():
                    task = parse_task(entry.row, self.allow_unlabelled)
                    tasks.append(self._assign_unique_id(task, has_explicit_id))
            self.funnel.record_outcome(entry.drop_reason)
            if self.passages is not None:
                self.passages |= {passage.id: passage for passage in entry.passages}
        return tasks

    def _assign_unique_id(self, task: Task, has_explicit_id: bool) -> Task:
        task_id = task.id
        while self._id_counts[task_id]:
            if has_explicit_id:
                raise InputError(f"the id {task_id!r} is used twice")
            self._id_counts[task_id] += 1
            task_id = f"{task_id}-{self._id_counts[task_id]}"
        self._id_counts[task_id] = 1
        return task if task_id == task.id else replace(task, id=task_id)


def read_tasks(source: PathLike) -> list[Task]:
    """Read a file in any layout of `data.importers.layouts`, or the dataset `hf:ORG/NAME[:CONFIG[:SPLIT]]`."""
    if read_question_lines(Path(source)):
        raise InputError(f"{source}: has questions but no answers or rubrics; {_LABEL_HINT}")
    reader = TaskReader(parse_language_code(source))
    return _collect_tasks(source, read_rows(Path(source), reader.parse_row), reader.funnel)


def read_questions(source: PathLike) -> list[Task]:
    """Like `read_tasks`, but labels are optional. Also reads a text file of questions, and the log of `serve`."""
    reader = TaskReader(parse_language_code(source), allow_unlabelled=True)

    def parse_row(row: Row) -> list[Task]:
        if not is_log_row(row):
            return reader.parse_row(row)
        is_conversation = row["type"] == "conversation"
        return reader.parse_row({name: row.get(name) for name in ("id", "messages")}) if is_conversation else []

    if (questions := read_question_lines(Path(source))) is not None:
        return _collect_tasks(source, (parse_row({"question": question}) for question in questions), reader.funnel)
    return _collect_tasks(source, read_rows(Path(source), parse_row), reader.funnel)


def read_prompts(source: PathLike) -> list[Task]:
    """Read prompts as tasks. A row without `rubrics` gets `DEFAULT_RUBRIC`."""
    reader = TaskReader(parse_language_code(source))

    def parse_row(row: Row) -> list[Task]:
        tasks = reader.parse_row(row | {"rubrics": pop_field(row, "rubrics") or [DEFAULT_RUBRIC_TEXT]})
        for task in tasks:
            get_follow_up_tasks(task)  # validates `turns` while an error can still name the line
        return tasks

    prompts = [task for row_tasks in read_rows(Path(source), parse_row) for task in row_tasks]
    if not prompts:
        raise InputError(f"{source}: no prompts")
    return prompts


def parse_task(row: Row, allow_unlabelled: bool = False) -> Task:
    """Pop the task's fields from `row`. The remaining fields become `Task.extra`."""
    field_names = ", ".join(row)
    explicit_id = pop_field(row, "id")
    question = pop_field(row, "question")
    messages = pop_field(row, "messages")
    if messages is None and question is None:
        raise InputError(
            f"a task needs a `question` that is not empty, or `messages`; this row's fields are: {field_names}"
        )
    messages = parse_messages(
        messages or [*pop_history(row), {"role": "user", "content": coerce_text(question, "question")}]
    )
    if messages[-1]["role"] != "user":
        raise InputError("a task's `messages` must end with a user message")
    answers = parse_text_list(pop_answers(row), "answers")
    rubrics = validate_rubrics(drop_nulls(_parse_list(decode_field(pop_field(row, "rubrics")), "rubrics")))
    raw_answerable = pop_field(row, "answerable")
    answerable = True if str(raw_answerable).lower() == "none" else parse_boolean(raw_answerable)
    if answerable is None:
        raise InputError(f"`answerable` must be true or false, not {raw_answerable!r}")
    if answerable and not (answers or rubrics or allow_unlabelled):
        raise InputError(
            f"a task needs at least one of `answers`, or `rubrics`; this row's fields are: {field_names}. "
            f"If the questions are unlabelled, {_LABEL_HINT}"
        )
    for key in ("gold_ids", "hidden_ids"):
        if passage_ids := parse_text_list(decode_field(pop_field(row, key)), key):
            row[key] = passage_ids
    if tool_choice := pop_field(row, "tool_choice"):
        row["tool_choice"] = str(tool_choice).strip().lower()
        if row["tool_choice"] not in ("auto", "none"):
            raise InputError(f"`tool_choice` must be auto or none, not {tool_choice!r}")
    task_id = compute_fingerprint(messages) if explicit_id is None else coerce_text(explicit_id, "id")
    return Task(task_id, messages, answers, row, rubrics, answerable)


def parse_text_list(value: object, name: str) -> list[str]:
    """Return the non-empty strings in a scalar or list `value`. `name` is the field name for error messages."""
    strings = (coerce_text(item, name) for item in _parse_list(value, name))
    return [text for text in strings if text]


def serialize_task(task: Task) -> Row:
    row: Row = {"id": task.id, "messages": task.messages}
    if task.answers:
        row["answers"] = task.answers
    if task.rubrics:
        row["rubrics"] = task.rubrics
    if not task.answerable:
        row["answerable"] = False
    return row | task.extra


def get_follow_up_tasks(task: Task) -> list[Task]:
    """Return one task for each of a chat prompt's `turns` after the first."""
    turns = parse_text_list(task.extra.get("turns"), "turns") if task.is_chat else []
    return [Task(task.id, [{"role": "user", "content": turn}], rubrics=[DEFAULT_RUBRIC]) for turn in turns[1:]]


def split_holdout[RowT: (Task, Pair)](rows: Sequence[RowT], fraction: float) -> tuple[list[RowT], list[RowT]]:
    """Split into (training, holdout) by question key, so no seed changes the split and duplicates stay together."""
    keys = [compute_question_key(row.messages[-1]["content"]) for row in rows]
    unique_keys = sorted(set(keys))
    holdout_keys = set(unique_keys[: min(MAX_HOLDOUT, int(fraction * len(unique_keys)))])
    training_rows = [row for row, key in zip(rows, keys, strict=True) if key not in holdout_keys]
    holdout_rows = [row for row, key in zip(rows, keys, strict=True) if key in holdout_keys]
    return training_rows, holdout_rows


def _collect_tasks(source: PathLike, tasks_by_row: Iterable[list[Task]], funnel: Funnel) -> list[Task]:
    """Flatten `tasks_by_row`, and report the rows that `funnel` counts as dropped."""
    tasks = [task for row_tasks in tasks_by_row for task in row_tasks]
    drop_summary = ", ".join(f"{count:,} {reason}" for reason, count in funnel.drop_counts.items())
    if not tasks:
        raise InputError(f"{source}: no tasks" + (f" ({drop_summary})" if drop_summary else ""))
    if drop_summary:
        logger.warning(f"{source}: dropped {drop_summary}")
    return tasks


def _parse_list(value: object, name: str) -> list[Any]:
    value = decode_cell(value)
    if isinstance(value, TableCell) and _SERIALIZED_LIST_START.match(value):
        raise InputError(f"`{name}` looks like a list, but is not valid JSON; check its quotes and commas")
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None]
