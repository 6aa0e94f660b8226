"""The policy of a model behind a chat endpoint, which can be run but not trained."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from random import Random

from searchtune.models.chat.context import count_results_to_drop, drop_results
from searchtune.models.client import Client
from searchtune.models.client.protocol import ChatRequest, Reply
from searchtune.types import Message, StopReason, TokenSequence, ToolSchema, Turn, Usage
from searchtune.utils.errors import RunError, ServiceError
from searchtune.utils.logging import WarningLimiter

# The wording of OpenAI, vLLM, llama.cpp and Anthropic.
_CONTEXT_ERROR = re.compile(r"context[ _](?:length|window|size)|prompt is too long")


@dataclass(frozen=True)
class EndpointPolicy:
    """A model behind a chat endpoint. It returns no token ids, so it cannot be trained."""

    client: Client
    temperature: float
    max_tokens: int
    warn: WarningLimiter = field(default_factory=WarningLimiter)
    private: bool = False
    """For end users' questions: replies are not cached, and errors are raised, not logged, as they may quote them."""
    on_reply: Callable[[Reply], None] = lambda reply: None

    def start_conversation(self, tools: list[ToolSchema], rng: Random, may_call: bool = True) -> "EndpointConversation":
        return EndpointConversation(self, tools, rng, may_call)


@dataclass
class EndpointConversation:
    policy: EndpointPolicy
    tools: list[ToolSchema]
    rng: Random
    may_call: bool
    tokens: TokenSequence = field(default_factory=TokenSequence)
    usage: list[Usage | None] = field(default_factory=list)
    _history: list[Message] = field(default_factory=list)
    """Unlike an episode's messages, these include the provider's originals."""
    _dropped_count: int = 0

    async def generate_answer(self, messages: list[Message], keep_prefill: bool) -> Turn:
        """Generate a turn from a request without tools or calls, for a server that ignores `tool_choice`."""
        self._history = _inline_tool_results(drop_results(self._history + messages, self._dropped_count))
        self.tools = []
        return await self.generate_turn([])

    async def generate_turn(self, messages: list[Message]) -> Turn:
        policy = self.policy
        self._history += messages
        remaining_tokens = policy.max_tokens - sum(turn.output_tokens for turn in self.usage if turn)
        if remaining_tokens <= 0:
            return Turn(cut_off=StopReason.TOKEN_LIMIT)
        tool_choice = None if self.may_call else "none"
        seed = self.rng.getrandbits(31)
        history = drop_results(self._history, self._dropped_count)
        request = ChatRequest(
            history, remaining_tokens, policy.temperature, seed, tools=self.tools, tool_choice=tool_choice
        )
        try:
            reply = await (policy.client.model.complete if policy.private else policy.client.reply)(request)
        except ServiceError as error:
            dropped_count = count_results_to_drop(history, self._dropped_count)
            if dropped_count > self._dropped_count and _CONTEXT_ERROR.search(str(error)):
                self._dropped_count = dropped_count
                return await self.generate_turn([])
            if policy.private:
                raise RunError(f"{policy.client.name} failed: {error}") from None
            policy.warn(f"{policy.client.name} failed: {error}; such episodes are left ungraded")
            return Turn(cut_off=StopReason.MODEL_FAILED)
        self.usage.append(reply.usage)
        self._history.append(reply.to_message())
        policy.on_reply(reply)
        return replace(reply.turn, dropped_count=self._dropped_count)


def attach_originals(messages: list[Message], replies: list[Reply]) -> list[Message]:
    """Attach the provider's original to each assistant message that the agent loop recorded unchanged."""
    remaining_replies = iter(replies)
    pairs = (
        (message, next(remaining_replies, None) if message["role"] == "assistant" else None) for message in messages
    )
    return [reply.to_message() if reply and reply.turn.to_message() == message else message for message, reply in pairs]


def _inline_tool_results(messages: list[Message]) -> list[Message]:
    """Drop the turns that made calls, and append their results to the preceding user message."""
    kept_messages = [
        message
        for message, next_message in pairwise([*messages, {}])
        if message["role"] != "assistant" or next_message.get("role") != "tool"
    ]
    blocks = groupby(kept_messages, lambda message: "user" if message["role"] == "tool" else message["role"])
    return [_merge_messages(role, list(block)) for role, block in blocks]


def _merge_messages(role: str, messages: list[Message]) -> Message:
    if role == "assistant" and len(messages) == 1:
        return messages[0]  # an earlier answer keeps its original
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}
