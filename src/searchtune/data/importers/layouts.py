"""Detects the layouts of published QA and chat datasets, and converts their rows to task fields."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from searchtune.data.importers.answers import ANSWER_FIELDS, pop_answers
from searchtune.data.importers.ifeval import convert_instruction
from searchtune.data.importers.messages import is_trained, strip_tag_instructions
from searchtune.data.importers.trajectories import (
    FAILED_TRAJECTORY_REASON,
    MESSAGE_FIELDS,
    get_gold_answers,
    pop_conversation,
)
from searchtune.types import Row, SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.readers.cells import decode_cell, decode_field, parse_boolean
from searchtune.utils.readers.rows import coerce_text, normalize_field_name, pop_field

DEFAULT_RUBRIC_TEXT = "The reply does what the user's last message asks, correctly and in full."
"""The judge rubric for a chat prompt that has neither answers nor rubrics."""
FIELD_ALIASES = {
    "id": ("_id", "example_id", "task_id", "question_id", "key", "original_index", "unnamed:_0"),
    "question": ("problem", "prompt", "query"),
    "language": ("lang",),
}
_CONTENT_FIELDS = ("question", "instruction", "text", "contents", *MESSAGE_FIELDS, *FIELD_ALIASES["question"])
_RECORDING_FIELDS = ("agent", "budget", "format_version", "tool_calls")
_LANGUAGE_IN_NAME = re.compile(r"(?:xquad\.|mt[_-]bench[_-])([a-z]{2})(?![a-z])", re.IGNORECASE)


@dataclass
class DatasetEntry:
    """One example of a dataset during conversion. Field lookups compare normalized names."""

    row: Row
    passages: list[SearchResult] = field(default_factory=list)
    drop_reason: str | None = None
    """Set if the entry cannot be used as a task."""
    location: str = ""
    """The position of the entry in a row that contains several, such as "question 3"."""

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Prepend `location` to the message of an `InputError`."""
        try:
            yield
        except InputError as error:
            prefix = f"{self.location}: " if self.location else ""
            raise InputError(f"{prefix}{error}") from None

    def has_fields(self, *names: str) -> bool:
        return set(names) <= set(map(normalize_field_name, self.row))

    def pop_field(self, *names: str) -> Any:
        return decode_cell(pop_field(self.row, *names))

    def peek_field(self, *names: str) -> Any:
        return decode_cell(pop_field(dict(self.row), *names))

    def add_passage(self, title: Any, text: Any, is_gold: bool) -> None:
        title, text = coerce_text(title, "title"), coerce_text(text, "context")
        passage = SearchResult(compute_fingerprint([title, text]), title, text)
        self.passages.append(passage)
        if is_gold and passage.id not in self.row.setdefault("gold_ids", []):
            self.row["gold_ids"].append(passage.id)


def parse_language_code(source: PathLike) -> str | None:
    """XQuAD and MT-Bench state their language only in the name of the file or configuration."""
    match = _LANGUAGE_IN_NAME.search(Path(source).name)
    return match[1].lower() if match else None


def convert_entries(row: Row, language: str | None = None) -> Iterator[DatasetEntry]:
    """Yield the entries of `row` with their fields converted to the task layout. `language` is the default."""
    for entry in unwrap_entries(row):
        field_names = set(map(normalize_field_name, entry.row))
        for name, (convert, marker_fields) in _LAYOUT_CONVERTERS.items():
            if not field_names.isdisjoint(marker_fields):
                with entry.prefix_errors(), _report_malformed_row(name):
                    convert(entry)
                field_names = set(map(normalize_field_name, entry.row))
        for name, aliases in FIELD_ALIASES.items():
            names = [alias for alias in (name, *aliases) if alias in field_names]
            if names and not (name == "question" and entry.peek_field("messages")):
                value = pop_field(entry.row, *names)
                if value is not None:
                    entry.row[name] = value
        if language:
            entry.row.setdefault("language", language)
        yield entry


def unwrap_entries(row: Row) -> list[DatasetEntry]:
    """Return `row` as one entry, or its nested rows if it is an entire dataset, as in SQuAD."""
    with _report_malformed_row("SQuAD"):
        return list(_iter_entries(row))


def make_open_ended(row: Row, reference: Any) -> None:
    """Store `reference` in `row`, and add the default rubric if it is answerable but has no answers or rubrics."""
    if reference:
        row["reference"] = reference
    is_unanswerable = parse_boolean(pop_field(dict(row), "answerable")) is False
    if not is_unanswerable and pop_field(dict(row), "rubrics", *ANSWER_FIELDS) is None:
        row["rubrics"] = [DEFAULT_RUBRIC_TEXT]


@contextmanager
def _report_malformed_row(layout: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"has the fields of {layout}, but not its shape ({type(error).__name__}: {error})") from None


def _iter_entries(row: Row) -> Iterator[DatasetEntry]:
    root = DatasetEntry(row)
    if not set(map(normalize_field_name, row)).isdisjoint(_CONTENT_FIELDS):
        yield root
        return
    nested_rows = root.peek_field("data", "example", "examples", "rows", "items", "questions", "tasks")
    if isinstance(nested_rows, list) and all(isinstance(item, dict) for item in nested_rows):
        nested_entries = (entry for nested_row in nested_rows for entry in _iter_entries(nested_row))
        yield from (
            DatasetEntry(entry.row, location=f"question {number}") for number, entry in enumerate(nested_entries, 1)
        )
    elif root.has_fields("paragraphs"):
        for paragraph in map(DatasetEntry, root.peek_field("paragraphs")):
            shared_fields = {"title": root.peek_field("title"), "context": paragraph.peek_field("context")}
            yield from (DatasetEntry(question_row | shared_fields) for question_row in paragraph.peek_field("qas"))
    else:
        yield root


def _convert_metadata(entry: DatasetEntry) -> None:
    """Flatten `metadata`. SimpleQA serializes it as a Python literal; FlashRAG stores the original fields in it."""
    value = decode_field(entry.peek_field("metadata"))
    if isinstance(value, dict) and value.keys() & {"answer_type", "supporting_facts"}:
        entry.pop_field("metadata")
        entry.row = value | entry.row


def _convert_frames(entry: DatasetEntry) -> None:
    if links := entry.pop_field("wiki_links"):
        other_fields = {
            key: value
            for key, value in entry.row.items()
            if not normalize_field_name(key).startswith("wikipedia_link_")
        }
        entry.row = other_fields | {"wiki_links": decode_field(links)}


def _convert_gaia(entry: DatasetEntry) -> None:
    if entry.has_fields("final_answer", "file_name"):
        if entry.pop_field("file_name"):
            entry.drop_reason = "with an attached file"
        elif entry.peek_field("final_answer") == "?":
            entry.drop_reason = "with a hidden answer"


def _convert_evouna(entry: DatasetEntry) -> None:
    if entry.has_fields("golden_answer", "improper"):
        entry.drop_reason = "marked improper" if parse_boolean(entry.pop_field("improper")) else None
        answers = coerce_text(pop_field(entry.row, "golden_answer") or "", "golden_answer").split("/")
        entry.row = {"question": pop_field(entry.row, "question"), "answers": answers}


def _convert_verl(entry: DatasetEntry) -> None:
    """The verl layout, used by Search-R1. Its `prompt` wraps the question in tag-format instructions."""
    if isinstance(reward := entry.peek_field("reward_model"), dict):
        ground_truth = reward["ground_truth"]
        prompt = entry.pop_field("prompt")
        entry.pop_field("reward_model")
        entry.row["answers"] = entry.pop_field("answers", "golden_answers") or (
            ground_truth["target"] if isinstance(ground_truth, dict) else ground_truth
        )
        if not entry.peek_field("question"):
            entry.row["question"] = strip_tag_instructions(prompt[-1]["content"])
        if entry.has_fields("id", "data_source"):  # in a merged file, ids are unique only within a `data_source`
            entry.row["id"] = f"{entry.peek_field('data_source')}-{entry.pop_field('id')}"


def _convert_hotpotqa(entry: DatasetEntry) -> None:
    """Also 2WikiMultiHopQA. The Hub's copies store `context` and `supporting_facts` in columnar form."""
    if entry.has_fields("context", "supporting_facts"):
        context = entry.pop_field("context") or []
        facts = entry.pop_field("supporting_facts") or []
        if isinstance(context, dict):
            context = zip(context["title"], context.get("sentences") or context["content"], strict=True)
        gold_titles = set(facts["title"] if isinstance(facts, dict) else (title for title, _ in facts))
        for title, sentences in context:
            entry.add_passage(title, " ".join(sentence.strip() for sentence in sentences), title in gold_titles)


def _convert_musique(entry: DatasetEntry) -> None:
    if entry.has_fields("paragraphs", "answer_aliases"):
        answerable = bool(parse_boolean(entry.peek_field("answerable"))) or entry.peek_field("answerable") is None
        for paragraph in map(DatasetEntry, entry.pop_field("paragraphs") or []):
            is_gold = answerable and bool(parse_boolean(paragraph.pop_field("is_supporting")))
            entry.add_passage(paragraph.row["title"], paragraph.row["paragraph_text"], is_gold)
        answers = [pop_field(entry.row, "answer"), *(entry.pop_field("answer_aliases") or [])]
        if answerable:
            entry.row["answers"] = answers
        else:  # the full set repeats each id without its evidence
            entry.row["id"] = f"{entry.pop_field('id')}-unanswerable"


def _convert_squad(entry: DatasetEntry) -> None:
    answers = entry.peek_field("answers")
    has_spans = isinstance(answers, dict) or (
        isinstance(answers, list) and any(isinstance(span, dict) for span in answers)
    )
    if entry.has_fields("context") and (has_spans or entry.has_fields("is_impossible")):
        answers = entry.pop_field("answers") or []
        texts = answers["text"] if isinstance(answers, dict) else [pop_field(dict(span), "text") for span in answers]
        answerable = bool(texts) and not parse_boolean(entry.pop_field("is_impossible"))
        title = coerce_text(entry.pop_field("title") or "", "title").replace("_", " ")
        entry.add_passage(title, pop_field(entry.row, "context"), answerable)
        entry.row = {
            key: value for key, value in entry.row.items() if key not in ("plausible_answers", "is_impossible")
        }
        if answerable:
            entry.row["answers"] = list(dict.fromkeys(coerce_text(text, "answers") for text in texts))
        else:
            entry.row["answerable"] = False
        if title:
            entry.row["title"] = title


def _convert_mt_bench(entry: DatasetEntry) -> None:
    """The task is the first turn. `turns` retains all of them, for commands that generate the follow-up turns."""
    if isinstance(turns := entry.peek_field("turns"), list) and not entry.peek_field("question", "messages"):
        entry.pop_field("turns")
        entry.row |= {"question": turns[0], "turns": [coerce_text(turn, "turns") for turn in turns]}
        make_open_ended(entry.row, entry.pop_field("reference"))


def _convert_ifeval(entry: DatasetEntry) -> None:
    if entry.has_fields("instruction_id_list", "kwargs"):
        instructions = zip(
            entry.peek_field("instruction_id_list"), decode_field(entry.pop_field("kwargs")), strict=True
        )
        entry.row["rubrics"] = [
            rubric for name, arguments in instructions for rubric in convert_instruction(name, arguments)
        ]
        entry.row["instruction_id_list"] = entry.pop_field("instruction_id_list")


def _convert_chat_log(entry: DatasetEntry) -> None:
    """The task is the conversation up to its last user turn, and the reply to that is its `reference`."""
    if entry.peek_field("question") and not entry.peek_field(*MESSAGE_FIELDS):
        return
    remaining_fields = dict(entry.row)
    answers = get_gold_answers(entry.row)
    conversation = pop_conversation(remaining_fields, answers)
    if not conversation:
        return
    messages = conversation.messages
    last_index_by_role = {message["role"]: index for index, message in enumerate(messages)}
    user_index = last_index_by_role.get("user", 0)
    reply_index = last_index_by_role.get("assistant", 0)
    if reply_index <= user_index:
        entry.row = remaining_fields | {"messages": messages}
        return
    entry.row = {name: value for name, value in remaining_fields.items() if name not in _RECORDING_FIELDS}
    entry.row["messages"] = messages[: user_index + 1]
    entry.drop_reason = FAILED_TRAJECTORY_REASON if conversation.failed else None
    is_target = is_trained(messages[reply_index])
    if answers or (conversation.answer and is_target):
        pop_answers(entry.row)
        entry.row["answers"] = answers or [conversation.answer]
    make_open_ended(entry.row, messages[reply_index]["content"] if is_target else None)


_LAYOUT_CONVERTERS = {
    "SimpleQA": (_convert_metadata, ["metadata"]),
    "FRAMES": (_convert_frames, ["wiki_links"]),
    "GAIA": (_convert_gaia, ["file_name"]),
    "EVOUNA": (_convert_evouna, ["improper"]),
    "Search-R1": (_convert_verl, ["reward_model"]),
    "HotpotQA": (_convert_hotpotqa, ["supporting_facts"]),
    "MuSiQue": (_convert_musique, ["answer_aliases"]),
    "SQuAD": (_convert_squad, ["context"]),
    "MT-Bench": (_convert_mt_bench, ["turns"]),
    "IFEval": (_convert_ifeval, ["instruction_id_list"]),
    "a chat log": (_convert_chat_log, [*MESSAGE_FIELDS, "output", "response", "completion", "instances"]),
}
"""Layout name -> (converter, marker fields). Converters run in order, on rows that have any of their marker fields."""
