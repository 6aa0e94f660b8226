"""Reads the conversation log of `serve`, and converts its feedback to preference pairs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from searchtune.data.importers.messages import parse_messages
from searchtune.types import Message, Pair, Row
from searchtune.utils.conversation_log import CONVERSATION_TYPE, FEEDBACK_TYPE, FORMAT_VERSION
from searchtune.utils.errors import InputError
from searchtune.utils.files import check_format_version, compute_fingerprint
from searchtune.utils.readers.rows import coerce_text

_VOTES_BY_RATING = {"up": 1, "down": -1}


class LoggedResponse(NamedTuple):
    messages: list[Message]
    text: str


def is_log_row(row: Row) -> bool:
    return "format_version" in row and row.get("type") in (CONVERSATION_TYPE, FEEDBACK_TYPE)


@dataclass
class FeedbackCollector:
    """Collects the rows of a log, in order. The last feedback for an id overrides any earlier one."""

    responses_by_id: dict[str, LoggedResponse] = field(default_factory=dict)
    votes_by_id: dict[str, int] = field(default_factory=dict)

    def add_row(self, row: Row) -> None:
        check_format_version("the conversation log", row, FORMAT_VERSION, "remove this row")
        conversation_id = coerce_text(row.get("id"), "id")
        if row["type"] == CONVERSATION_TYPE:
            response = coerce_text(row.get("response") or "", "response")
            self.responses_by_id[conversation_id] = LoggedResponse(parse_messages(row.get("messages")), response)
        elif (rating := str(row.get("rating"))) in _VOTES_BY_RATING:
            self.votes_by_id[conversation_id] = _VOTES_BY_RATING[rating]
        else:
            raise InputError(f"`rating` must be up or down, not {rating[:40]!r}")

    def build_pairs(self) -> list[Pair]:
        """Pair up-rated with down-rated responses to identical messages. The votes of identical responses are summed.

        The shorter side is repeated, so each response is used and the pair count is linear in the log's size."""
        messages_by_key: dict[str, list[Message]] = {}
        votes_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for conversation_id, (messages, text) in self.responses_by_id.items():
            if text and conversation_id in self.votes_by_id:
                key = compute_fingerprint(messages)
                messages_by_key[key] = messages
                votes_by_key[key][text] += self.votes_by_id[conversation_id]
        pairs = []
        for key, votes in votes_by_key.items():
            up_rated, down_rated = +votes, -votes
            text_pairs = islice(zip(cycle(up_rated), cycle(down_rated)), max(len(up_rated), len(down_rated)))
            pairs += [Pair(messages_by_key[key], chosen, rejected, "a") for chosen, rejected in text_pairs]
        return pairs

    def describe_feedback(self) -> str:
        vote_counts = Counter(self.votes_by_id.get(conversation_id, 0) for conversation_id in self.responses_by_id)
        return (
            f"the log has {vote_counts[1]:,} up-rated, {vote_counts[-1]:,} down-rated and {vote_counts[0]:,} unrated "
            "responses, and a pair needs an up-rated and a different, down-rated response to identical messages"
        )
