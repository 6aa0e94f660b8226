"""An episode's context, and the rule by which old tool results are dropped from it when it is full."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from searchtune.types import Message, TokenSequence, ToolSchema

if TYPE_CHECKING:
    from searchtune.models.chat.renderer import ChatRenderer

DROPPED_RESULT = "(Removed to save space.)"
_TURN: Message = {"role": "assistant"}


def count_results_to_drop(messages: Sequence[Message], dropped_count: int) -> int:
    """Return the next `dropped_count`, which adds the older half of the remaining tool messages.

    The latest turn's results always remain. Dropping half makes the rule rare, and each use invalidates the KV cache.
    """
    roles = [message["role"] for message in messages]
    result_count = roles.count("tool")
    latest_count = next((index for index, role in enumerate(reversed(roles)) if role != "tool"), 0)
    return max(dropped_count, min(result_count - latest_count, (dropped_count + result_count + 1) // 2))


def drop_results(messages: Sequence[Message], dropped_count: int) -> list[Message]:
    """Replace the content of the first `dropped_count` tool messages, unless it is shorter than the placeholder."""
    indices = set([index for index, message in enumerate(messages) if message["role"] == "tool"][:dropped_count])
    return [
        message | {"content": min(message["content"], DROPPED_RESULT, key=len)} if index in indices else message
        for index, message in enumerate(messages)
    ]


@dataclass
class _Exchange:
    messages: list[Message]
    call_names: Sequence[str]
    """The tools that the previous turn called. Some chat templates name the tool in its result."""
    turn_ids: list[int] = field(default_factory=list)
    """The assistant turn after `messages`."""


@dataclass
class TokenContext:
    """Builds `tokens`. Dropping results starts a new segment, so every completion token keeps its sampling context."""

    chat: "ChatRenderer"
    tools: list[ToolSchema]
    tokens: TokenSequence = field(default_factory=TokenSequence)
    dropped_count: int = 0
    _exchanges: list[_Exchange] = field(default_factory=list)

    def append_messages(self, messages: list[Message], call_names: Sequence[str] = ()) -> None:
        self._exchanges.append(_Exchange(messages, call_names))
        self.tokens.ids += self._render_messages(messages, call_names)

    def append_turn_ids(self, ids: list[int], is_completion: bool) -> None:
        self._exchanges[-1].turn_ids += ids
        if is_completion:
            self.tokens.append_completion(ids)
        else:
            self.tokens.ids += ids

    def reserve_tokens(self, token_count: int, context_tokens: int) -> bool:
        """Drop results until `token_count` more tokens fit, and return whether they do. Turns keep their ids."""
        while len(self.tokens.ids) + token_count > context_tokens:
            messages = [message for exchange in self._exchanges for message in (_TURN, *exchange.messages)]
            dropped_count = count_results_to_drop(messages, self.dropped_count)
            if dropped_count == self.dropped_count:
                return False
            self.dropped_count = dropped_count
            self.tokens.start_segment()
            for exchange in self._exchanges:
                kept_messages = drop_results(exchange.messages, dropped_count)
                self.tokens.ids += self._render_messages(kept_messages, exchange.call_names) + exchange.turn_ids
                dropped_count = max(0, dropped_count - sum(message["role"] == "tool" for message in kept_messages))
        return True

    def _render_messages(self, messages: list[Message], call_names: Sequence[str]) -> list[int]:
        if self.tokens.ids:
            return self.chat.render_continuation(messages, call_names)
        return self.chat.render_prompt(messages, self.tools)
