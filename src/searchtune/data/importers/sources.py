"""Detects the kind of rows in a file or Hub dataset, and reads them with the user's column mapping."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from searchtune.data.conversations import Transcript, parse_conversation
from searchtune.data.importers.answers import ANSWER_FIELDS
from searchtune.data.importers.layouts import FIELD_ALIASES, DatasetEntry, parse_language_code, unwrap_entries
from searchtune.data.importers.trajectories import FAILED_TRAJECTORY_REASON, MESSAGE_FIELDS, pop_conversation
from searchtune.data.tasks import TaskReader
from searchtune.search.ingest.passages import parse_passage
from searchtune.settings.importing import DatasetKind, ReadSettings
from searchtune.types import Row, SearchResult, Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger
from searchtune.utils.readers.cells import decode_cell, decode_field
from searchtune.utils.readers.formats import HUB_PREFIX, read_rows
from searchtune.utils.readers.rows import normalize_field_name, pop_field

SAMPLE_ROW_COUNT = 100
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*(?:[@:].*)?")
_FILE_SUFFIX = re.compile(r"\.(?:jsonl?|[ct]sv|txt|gz|parquet|xls[xm]?|ods|toml)$", re.IGNORECASE)
_PAIR_FIELD_SETS = [{"chosen", "rejected"}, {"prompt", "a", "b"}, {"conversation_b"}, {"response_b"}, {"prediction_2"}]
_PROMPT_FIELDS = {"question", "instruction", *FIELD_ALIASES["question"], *MESSAGE_FIELDS}
_CONFLICTING_FIELDS = {"question": MESSAGE_FIELDS, "answers": ANSWER_FIELDS}
"""Fields that would otherwise take precedence over a mapped column."""


def resolve_source_path(source: PathLike, base_directory: Path = Path()) -> Path:
    """Resolve `source` to a path relative to `base_directory`, or to an `hf:` dataset.

    A bare ORG/NAME is a Hub id, unless it has a file suffix or ORG exists locally, which suggests a mistyped path."""
    name = Path(source).as_posix()
    local_path = base_directory / Path(source).expanduser()
    if name.startswith(HUB_PREFIX):
        return Path(name)
    is_hub_id = _HUB_ID.fullmatch(str(source)) and not _FILE_SUFFIX.search(name) and not local_path.parent.exists()
    return Path(HUB_PREFIX + name) if is_hub_id else local_path


class DatasetReader:
    """One pass over a dataset. `funnel` counts its rows, and `passages` optionally collects embedded passages."""

    def __init__(self, path: Path, settings: ReadSettings, with_passages: bool = False) -> None:
        self.path = path
        self.funnel = Funnel()
        self.passages: dict[str, SearchResult] = {}
        self._settings = settings
        self._with_passages = with_passages
        self._columns = settings.columns.dump_all()
        entries = chain.from_iterable(read_rows(path, unwrap_entries, settings.encoding, self._columns.values()))
        self._sample_rows = [entry.row for entry in islice(entries, SAMPLE_ROW_COUNT)]
        self._check_columns()

    @property
    def name(self) -> str:
        """The Hub id or the file name. The directory is omitted, so that outputs are machine-independent."""
        return self.path.as_posix() if self.path.as_posix().startswith(HUB_PREFIX) else self.path.name

    def detect_kind(self, chat_logs: DatasetKind = "tasks") -> DatasetKind:
        """Infer the kind from the first rows. `chat_logs` is the result for conversations without tool calls."""
        kinds = [_detect_row_kind(self._map_columns(row), chat_logs) for row in self._sample_rows]
        if "conversations" in kinds:
            return "conversations"
        return kinds[0] if kinds else "tasks"

    def iter_tasks(self) -> Iterator[Task]:
        language = self._settings.language or parse_language_code(self.path)
        open_ended = self._settings.open_ended or "reference" in self._columns
        reader = TaskReader(language, self.passages if self._with_passages else None, open_ended, self.funnel)

        def parse_row(row: Row) -> list[Task]:
            if "text" in self._columns and (text := pop_field(row, "text")):
                entry = DatasetEntry(row)
                entry.add_passage(pop_field(row, "title") or "", text, is_gold=True)
                if self._with_passages:
                    self.passages |= {passage.id: passage for passage in entry.passages}
            return list(map(self._split_answers, reader.parse_row(row)))

        return self._read_items(parse_row)

    def iter_conversations(self) -> Iterator[Transcript]:
        def parse_row(row: Row) -> list[Transcript]:
            if "reference" in self._columns:
                row |= {"prompt": pop_field(row, "messages", "question"), "response": pop_field(row, "reference")}
            return self._record_item(parse_conversation(row), FAILED_TRAJECTORY_REASON)

        return self._read_items(parse_row)

    def iter_passages(self) -> Iterator[SearchResult]:
        def parse_row(row: Row) -> list[SearchResult]:
            passage = parse_passage(row)
            return self._record_item(passage if passage.text else None, "without text")

        return self._read_items(parse_row)

    def _record_item[T](self, item: T | None, drop_reason: str) -> list[T]:
        """Count `item` in `funnel`, under `drop_reason` if it is None."""
        self.funnel.record_outcome(None if item else drop_reason)
        return [item] if item else []

    def _read_items[T](self, parse_row: Callable[[Row], list[T]]) -> Iterator[T]:
        def parse_entries(row: Row) -> list[T]:
            items = []
            for entry in unwrap_entries(row):
                mapped_row = self._map_columns(entry.row)
                try:
                    with entry.prefix_errors():
                        items += parse_row(mapped_row)
                except InputError as error:
                    if not self._settings.skip_bad:
                        raise
                    if "unreadable" not in self.funnel.drop_counts:
                        logger.warning(f"{self.path}: skipping bad rows, the first because {error}")
                    self.funnel.record_dropped("unreadable")
            return items

        return chain.from_iterable(read_rows(self.path, parse_entries, self._settings.encoding, self._columns.values()))

    def _map_columns(self, row: Row) -> Row:
        """Return `row` with the columns in `settings.columns` renamed. A dotted name selects a nested field."""
        remaining_fields = dict(row)
        mapped_fields = {}
        for name, column in self._columns.items():
            is_top_level = DatasetEntry(row).has_fields(normalize_field_name(column))
            top_key, *nested_keys = [column] if is_top_level else column.split(".")
            value = pop_field(dict(row), top_key, normalize_field_name(top_key))
            for key in nested_keys:
                value = decode_cell(value)
                value = pop_field(dict(value), key, normalize_field_name(key)) if isinstance(value, dict) else None
            mapped_fields[name] = decode_field(value) if name == "messages" else value
            for conflicting_field in (name, *_CONFLICTING_FIELDS.get(name, ())):
                pop_field(remaining_fields, conflicting_field)
            if not nested_keys:
                pop_field(remaining_fields, top_key, normalize_field_name(top_key))
        return remaining_fields | mapped_fields

    def _check_columns(self) -> None:
        """A mapped column that no sample row has is a typo, which would otherwise be read as an empty field."""
        names = list(dict.fromkeys(name for row in self._sample_rows for name in row))
        normalized_names = set(map(normalize_field_name, names))
        for column in self._columns.values():
            if normalized_names.isdisjoint(
                (normalize_field_name(column), normalize_field_name(column.partition(".")[0]))
            ):
                raise InputError(f"{self.path}: has no column `{column}`; its columns are: {', '.join(names)}")

    def _split_answers(self, task: Task) -> Task:
        if not (separator := self._settings.answer_separator):
            return task
        answers = [part.strip() for answer in task.answers for part in answer.split(separator) if part.strip()]
        return replace(task, answers=answers or task.answers)


def _detect_row_kind(row: Row, chat_log_kind: DatasetKind) -> DatasetKind:
    names = {normalize_field_name(name) for name, value in row.items() if value is not None}
    if any(fields <= names for fields in _PAIR_FIELD_SETS):
        return "pairs"
    if names & {"text", "contents"} and not names & _PROMPT_FIELDS:
        return "passages"
    try:
        conversation = pop_conversation(row)
    except InputError:
        return "tasks"  # the task parser reports the error, with its line number
    if conversation is None or conversation.messages[-1]["role"] == "user":
        return "tasks"
    has_tool_calls = any("tool_calls" in message for message in conversation.messages)
    is_trajectory = conversation.answer or "agent" in names or has_tool_calls
    return "conversations" if is_trajectory else chat_log_kind
