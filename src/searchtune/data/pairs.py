"""Reads preference pairs in common dataset layouts, and filters them by agreement between judges and the label."""

import re
from dataclasses import dataclass, field
from itertools import combinations, count, takewhile
from pathlib import Path
from typing import Any, Literal

from searchtune.data.conversation_log import FeedbackCollector, is_log_row
from searchtune.data.importers.messages import parse_messages, pop_history
from searchtune.rewards.graders.judge import Judge
from searchtune.types import Message, Pair, Row
from searchtune.utils.errors import InputError, ServiceError
from searchtune.utils.logging import logger
from searchtune.utils.readers.cells import decode_cell, parse_boolean
from searchtune.utils.readers.formats import read_rows
from searchtune.utils.readers.rows import TableCell, coerce_text, pop_field

Label = Literal["a", "b", "tie"]

MAX_PREDICTIONS = 64  # a row's pair count is quadratic in its predictions
ACCEPTED = "kept"
DISPUTED = "disputed"
UNJUDGED = "unjudged"

_RESPONSE_COLUMN_TEMPLATES = ("{}", "response_{}", "answer_{}", "conversation_{}")
_LABEL_PATTERNS: dict[Label, re.Pattern[str]] = {
    "a": re.compile(r"(model|response|answer)?a|left(vote)?"),
    "b": re.compile(r"(model|response|answer)?b|right(vote)?"),
    "tie": re.compile(r"(tie|draw|(tie)?both(bad|good))(vote)?"),
}
_VOTE_COLUMNS: dict[Label, str] = {"a": "winner_model_a", "b": "winner_model_b", "tie": "winner_tie"}
_PREFERENCE_LABELS: dict[str, Label] = {"0": "tie", "1": "a", "2": "b"}
_SPEAKER_PREFIX = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def read_pairs(path: Path, require_labels: bool, encoding: str | None = None) -> list[Pair]:
    """Read all pairs, including ties. With `require_labels`, a row without a label is an error."""
    log = FeedbackCollector()

    def parse_row(row: Row) -> list[Pair]:
        if not is_log_row(row):
            return _parse_pairs(row, require_labels)
        log.add_row(row)
        return []

    pairs = [pair for row_pairs in read_rows(path, parse_row, encoding) for pair in row_pairs]
    pairs += log.build_pairs()
    feedback_summary = f"; {log.describe_feedback()}" if log.responses_by_id else ""
    if not pairs:
        raise InputError(f"{path}: no pairs{feedback_summary}")
    if feedback_summary:
        logger.info(f"{path}: {len(pairs):,} pairs{feedback_summary}")
    return pairs


def serialize_pair(pair: Pair) -> Row:
    """Serialize `pair` in searchtune's layout."""
    prompt = pair.messages[0]["content"] if len(pair.messages) == 1 else pair.messages
    row = {"prompt": prompt, "a": pair.a, "b": pair.b}
    if pair.label:
        row["label"] = pair.label
    return row | pair.extra


@dataclass
class JudgeEnsemble:
    """Accepts a pair if at least `required_votes` of the `judges` agree with its label."""

    judges: list[Judge]
    required_votes: int
    _responsive_judges: set[str] = field(default_factory=set)
    _errors_by_judge: dict[str, str] = field(default_factory=dict)

    async def review_pair(self, pair: Pair) -> str:
        """Return `ACCEPTED` or a drop reason. Stops once the outcome is decided; with no judges, accepts any pair."""
        if self.judges and (pair.label == "tie" or pair.a == pair.b):
            return "tied" if pair.label == "tie" else "identical"
        votes = 0
        max_votes = len(self.judges)
        for judge in self.judges:
            if votes >= self.required_votes or max_votes < self.required_votes:
                break
            try:
                agrees = await judge.compare_responses(pair.messages, pair.a, pair.b) == pair.label
            except ServiceError as error:  # counts as an abstention
                self._errors_by_judge[judge.client.name] = str(error)
                continue
            self._responsive_judges.add(judge.client.name)
            if agrees:
                votes += 1
            else:
                max_votes -= 1
        if votes >= self.required_votes:
            return ACCEPTED
        return DISPUTED if max_votes < self.required_votes else UNJUDGED

    def describe_failed_judge(self) -> str | None:
        """Return an error message for the first judge whose requests all failed, or None."""
        for name, cause in self._errors_by_judge.items():
            if name not in self._responsive_judges:
                return f"{name} judged no pair ({cause})"
        return None


def _parse_pairs(row: Row, require_labels: bool) -> list[Pair]:
    field_names = ", ".join(row)
    # Only a fallback for the prompt: next to `chosen` and `rejected`, `messages` duplicates `chosen`.
    messages = pop_field(row, "messages")
    prompt = pop_field(row, "prompt", "question") or _pop_alpaca_prompt(row)
    if prompt and (history := pop_history(row)):
        prompt = [*history, *(_extract_messages(prompt) or [{"role": "user", "content": prompt}])]
    prompt = prompt or messages
    predictions = list(takewhile(bool, (pop_field(row, f"prediction_{number}") for number in count(1))))
    if predictions:
        preferences = decode_cell(pop_field(row, "preference"))
        return _pair_predictions(_parse_prompt(prompt), predictions, preferences, require_labels)

    responses = [pop_field(row, "chosen"), pop_field(row, "rejected")]
    label: Label | None = "a"
    if responses == [None, None]:
        responses = [
            pop_field(row, *(template.format(side) for template in _RESPONSE_COLUMN_TEMPLATES)) for side in "ab"
        ]
        label = _pop_label(row)
    if None in responses:
        raise InputError(
            "a pair needs two replies that are not empty: `a` and `b`, `chosen` and `rejected`, or `conversation_a` "
            f"and `conversation_b`; this row's fields are: {field_names}"
        )
    if require_labels and not label:
        raise InputError(f"a pair needs a `label` (a, b or tie) or a `winner`; this row's fields are: {field_names}")

    messages_a, messages_b = (_build_conversation(prompt, response) for response in responses)
    if messages_a[-1]["role"] != "assistant" or messages_b[-1]["role"] != "assistant":
        raise InputError("both conversations must end with an assistant message")
    prompt_length = _count_prompt_messages(messages_a, messages_b)
    if not prompt_length:
        raise InputError("the two conversations do not start with the same user message")
    reply_a = _format_reply(messages_a[prompt_length:])
    reply_b = _format_reply(messages_b[prompt_length:])
    return [Pair(messages_a[:prompt_length], reply_a, reply_b, label, row)]


def _count_prompt_messages(messages_a: list[Message], messages_b: list[Message]) -> int:
    """Return the length of the longest common prefix that ends with a user message."""
    prompt_length = 0
    for length, (message_a, message_b) in enumerate(zip(messages_a, messages_b, strict=False), 1):
        if message_a != message_b:
            break
        if message_a["role"] == "user":
            prompt_length = length
    return prompt_length


def _pop_alpaca_prompt(row: Row) -> Any:
    instruction = pop_field(row, "instruction")
    if not instruction:
        return []
    input_text = pop_field(row, "input")
    if input_text is None:
        return instruction
    return f"{coerce_text(instruction, 'instruction')}\n\n{coerce_text(input_text, 'input')}"


def _pop_label(row: Row) -> Label | None:
    votes = [label for label, column in _VOTE_COLUMNS.items() if parse_boolean(pop_field(row, column))]
    if len(votes) > 1:
        raise InputError("more than one `winner_` column is set")
    if (value := pop_field(row, "label", "winner", "vote")) is None:
        return votes[0] if votes else None
    normalized_value = re.sub(r"[\W_]", "", str(value).lower())
    for label, pattern in _LABEL_PATTERNS.items():
        if pattern.fullmatch(normalized_value):
            return label
    # Numeric labels are rejected: datasets disagree on whether 1 is the first reply or the second.
    raise InputError(f"the label must be a, b or tie, not {value!r}")


def _pair_predictions(
    messages: list[Message], predictions: list[Any], preferences: Any, require_labels: bool
) -> list[Pair]:
    """Return all 2-combinations of `predictions`. `preferences` labels them in order: 0 is a tie, 1 is a, 2 is b."""
    if not 2 <= len(predictions) <= MAX_PREDICTIONS:
        raise InputError(f"a row needs 2 to {MAX_PREDICTIONS} predictions, and this has {len(predictions):,}")
    reply_pairs = list(combinations((coerce_text(prediction, "prediction") for prediction in predictions), 2))
    if preferences is None and not require_labels:
        return [Pair(messages, a, b) for a, b in reply_pairs]
    labels = []
    if isinstance(preferences, list):
        labels = [_PREFERENCE_LABELS.get(coerce_text(preference, "preference")) for preference in preferences]
    if len(labels) != len(reply_pairs) or None in labels:
        raise InputError(f"`preference` must list 0, 1 or 2 for each of the {len(reply_pairs)} pairs of predictions")
    return [Pair(messages, a, b, label) for (a, b), label in zip(reply_pairs, labels, strict=True)]


def _parse_prompt(prompt: Any) -> list[Message]:
    if not prompt:
        raise InputError("a pair needs a `prompt` that is not empty")
    return parse_messages(_extract_messages(prompt) or [{"role": "user", "content": prompt}])


def _build_conversation(prompt: Any, response: Any) -> list[Message]:
    """Return the full conversation of one side. `response` may repeat `prompt` or only continue it."""
    if messages := _extract_messages(response):
        includes_prompt = str(pop_field(dict(messages[0]), "role")).lower() != "assistant"
        return parse_messages(messages if includes_prompt else [*_parse_prompt(prompt), *messages])
    questions, replies = _extract_turn_texts(prompt), _extract_turn_texts(response)
    if questions and replies:  # Chatbot Arena stores parallel lists
        if len(questions) != len(replies):
            raise InputError(f"`prompt` has {len(questions)} turns, and a response has {len(replies)}")
        for question, reply in zip(questions, replies, strict=True):
            messages.append({"role": "user", "content": question or "(empty)"})
            messages.append({"role": "assistant", "content": reply or "(empty)"})
        return parse_messages(messages)
    return parse_messages([*_parse_prompt(prompt), {"role": "assistant", "content": coerce_text(response, "a reply")}])


def _extract_turn_texts(value: Any) -> list[Any]:
    value = decode_cell(TableCell(value)) if isinstance(value, str) else value
    return value if isinstance(value, list) and all(isinstance(turn, str | None) for turn in value) else []


def _extract_messages(value: Any) -> list[Message]:
    """Return the messages in a list, one object, or a `Human: ... Assistant: ...` transcript; [] for plain text."""
    value = decode_cell(value)
    if isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value:
        parts = _SPEAKER_PREFIX.split(value.strip())[1:]
        return [
            {"role": "user" if speaker == "Human" else "assistant", "content": text}
            for speaker, text in zip(parts[::2], parts[1::2], strict=True)
            if text.strip()
        ]
    items = value if isinstance(value, list) else [value]
    return list(items) if all(isinstance(item, dict) and pop_field(dict(item), "role") for item in items) else []


def _format_reply(messages: list[Message]) -> str:
    """Return the user-visible text. A multi-turn vote covers every turn, so later turns remain as a transcript."""
    visible = [message for message in messages if message["role"] in ("user", "assistant") and message["content"]]
    is_multi_turn = any(message["role"] == "user" for message in visible)
    return "\n\n".join(
        f"{message['role'].title()}: {message['content']}" if is_multi_turn and index > 0 else message["content"]
        for index, message in enumerate(visible)
    )
