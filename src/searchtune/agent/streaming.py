"""The agent loop for `ask` and `serve`: streams events, and restores earlier searches in follow-up requests."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from searchtune.agent.episode_state import AgentStep
from searchtune.agent.loop import Agent, prepend_system_prompt
from searchtune.agent.tools.base import Hit, RetrievedSource, Tool
from searchtune.inference.endpoint_policy import EndpointPolicy, attach_originals
from searchtune.inference.policy import TokenPolicy
from searchtune.models.chat.tool_parsers import extract_visible_prefix, extract_visible_text
from searchtune.models.client.protocol import Reply, remove_originals
from searchtune.search.excerpt import estimate_token_count
from searchtune.settings.agent import AgentSettings
from searchtune.types import Message, StopReason, Task, ToolCall, Trajectory, Turn

StreamEvent = str | ToolCall | list[RetrievedSource]
"""A text delta, a tool call that is starting, or the results of one search."""
StreamListener = Callable[[StreamEvent], None]

_STOP_REASON_DESCRIPTIONS = {
    StopReason.EMPTY: "the model's reply is empty",
    StopReason.OVER_BUDGET: "the model only made tool calls after `agent.budget` was spent",
    StopReason.TOKEN_LIMIT: "the reply reached `agent.max_tokens`",
    StopReason.CONTEXT_LIMIT: "the conversation and its search results filled the model's context",
    StopReason.MODEL_FAILED: "the model's endpoint failed",
}


@dataclass(frozen=True)
class AgentResponse:
    text: str
    """The user-visible text of all turns. It equals the concatenated text deltas."""
    sources: list[RetrievedSource]
    episode: Trajectory
    earlier_sources: list[RetrievedSource]
    """The sources of earlier replies that were restored into the context."""

    @property
    def failure_message(self) -> str:
        """Why the episode has no complete answer; empty if it has one."""
        description = _STOP_REASON_DESCRIPTIONS.get(self.episode.stop_reason)
        return f"no complete answer: {description}" if description else ""

    def resolve_citations(self, citations: Sequence[str]) -> list[RetrievedSource]:
        """Resolve citations such as `2`, `web:2` or `source:ID`. A rank takes precedence over an equal id."""
        sources = self.earlier_sources + self.sources
        by_key = {source.hit.result.id: source for source in sources} | {str(source.rank): source for source in sources}
        matches = (by_key.get(citation) or by_key.get(citation.split(":", 1)[-1]) for citation in citations)
        return [source for source in matches if source]


@dataclass(frozen=True)
class _CachedReply:
    messages: list[Message]
    sources: list[RetrievedSource]
    token_count: int


class SearchHistoryCache:
    """The tool calls and results behind the `max_replies` most recent replies.

    Clients send back only text, but the model is trained with its earlier searches in context, and answers follow-ups
    poorly without them."""

    def __init__(self, max_replies: int = 1024) -> None:
        self._max_replies = max_replies
        self._replies: OrderedDict[bytes, _CachedReply] = OrderedDict()

    def store_reply(
        self,
        client_messages: list[Message],
        reply_text: str,
        reply_messages: list[Message],
        sources: list[RetrievedSource],
    ) -> None:
        """Store `reply_messages`, the calls, results and answer that the client receives only as `reply_text`."""
        key = _compute_prefix_hashes([*client_messages, {"role": "assistant", "content": reply_text}])[-1]
        excerpt_sources = [
            replace(source, hit=Hit(replace(source.hit.result, text=""), source.hit.excerpt_text)) for source in sources
        ]
        self._replies[key] = _CachedReply(reply_messages, excerpt_sources, _count_message_tokens(reply_messages))
        self._replies.move_to_end(key)
        if len(self._replies) > self._max_replies:
            self._replies.popitem(last=False)

    def restore_searches(
        self, client_messages: list[Message], max_tokens: int
    ) -> tuple[list[Message], list[RetrievedSource]]:
        """Restore the searches of the latest replies, newest first, while the conversation fits in `max_tokens`."""
        messages = list(client_messages)
        sources: list[RetrievedSource] = []
        reply_indices = [index for index, message in enumerate(client_messages) if message["role"] == "assistant"]
        if not reply_indices:
            return messages, sources
        keys = _compute_prefix_hashes(client_messages)
        remaining_tokens = max_tokens - _count_message_tokens(client_messages)
        for index in reversed(reply_indices):
            reply = self._replies.get(keys[index])
            if not reply or reply.token_count > remaining_tokens:
                break
            remaining_tokens -= reply.token_count
            messages[index : index + 1] = reply.messages
            sources = reply.sources + sources
        return messages, sources


@dataclass(frozen=True)
class Responder:
    policy: TokenPolicy | EndpointPolicy
    tools: Sequence[Tool]
    settings: AgentSettings
    search_history: SearchHistoryCache = field(default_factory=SearchHistoryCache)

    async def generate_response(
        self,
        task: Task,
        rng: Random,
        budget: int | None = None,
        listener: StreamListener | None = None,
        stop_sequences: Sequence[str] = (),
    ) -> AgentResponse:
        """The reply ends before the first of `stop_sequences` in its text. Reasoning and calls are not matched."""
        emitter = _EventEmitter(listener or (lambda event: None), self.settings.thinking, stop_sequences)
        policy = self.policy
        replies: list[Reply] = []
        if isinstance(policy, EndpointPolicy):
            policy = replace(policy, private=True, on_reply=replies.append)
        elif listener or stop_sequences:
            policy = replace(policy, on_partial=emitter.handle_partial_turn)
        context_tokens = (
            policy.sampler.context_tokens if isinstance(policy, TokenPolicy) else self.settings.context_tokens
        )
        # Two thirds of the context are reserved for this reply's searches.
        messages, earlier_sources = self.search_history.restore_searches(task.messages, context_tokens // 3)
        last_rank = earlier_sources[-1].rank if earlier_sources else 0
        agent = Agent(policy, self.tools, self.settings, force_answer=True)
        episode = await agent.run(
            replace(task, messages=messages), rng, budget, emitter.handle_step, last_rank, lambda: emitter.is_stopped
        )
        # Only `search_history` keeps a provider's signatures and encrypted reasoning.
        episode.messages = remove_originals(episode.messages)
        episode.task = replace(task, messages=remove_originals(messages))
        emitter.flush_text()
        if emitter.is_stopped:
            episode.messages[-1] = Turn(emitter.text).to_message()
        elif episode.response and not extract_visible_text(Turn(episode.response)):
            episode.stop_reason = StopReason.EMPTY  # the reply is a call that the server did not parse
        if episode.response and not self.settings.search_first:
            reply_start = len(prepend_system_prompt(messages, ""))
            reply_messages = attach_originals(episode.messages[reply_start:], replies)
            self.search_history.store_reply(task.messages, emitter.text, reply_messages, emitter.sources)
        return AgentResponse(emitter.text, emitter.sources, episode, earlier_sources)


@dataclass
class _EventEmitter:
    """Converts agent steps and partial turns to events, and accumulates the reply's text and sources."""

    listener: StreamListener
    expects_reasoning: bool
    stop_sequences: Sequence[str]
    text: str = ""
    sources: list[RetrievedSource] = field(default_factory=list)
    is_stopped: bool = False
    _emitted_turn_text: str = ""
    _buffered_text: str = ""
    """Text that is not emitted yet, because it may be the start of a stop sequence."""

    def handle_partial_turn(self, turn: Turn) -> bool:
        """Return whether the reply has reached a stop sequence."""
        # Without an opening tag, text is known to be reasoning only once the closing tag arrives.
        if turn.thinking or not self.expects_reasoning:
            self._emit_text_delta(extract_visible_prefix(turn))
        return self.is_stopped

    def handle_step(self, step: AgentStep) -> None:
        if isinstance(step, Turn):
            self._emit_text_delta(extract_visible_text(step))
            self._emitted_turn_text = ""
            return
        if isinstance(step, list):
            self.sources += step
        self.listener(step)

    def flush_text(self, retained_length: int = 0) -> None:
        """Emit the buffered text, except for its last `retained_length` characters."""
        if delta := self._buffered_text[: max(0, len(self._buffered_text) - retained_length)]:
            self._buffered_text = self._buffered_text[len(delta) :]
            self.text += delta
            self.listener(delta)

    def _emit_text_delta(self, turn_text: str) -> None:
        if turn_text and not turn_text.startswith(self._emitted_turn_text):
            self._emitted_turn_text = ""  # a closing tag has reclassified the emitted text as reasoning
        delta = turn_text[len(self._emitted_turn_text) :]
        if not delta or self.is_stopped:
            return
        if (self.text or self._buffered_text) and not self._emitted_turn_text:
            delta = f"\n\n{delta}"
        self._emitted_turn_text = turn_text
        self._buffered_text += delta
        # The match that ends first wins, so that the reply does not depend on how the text was split into deltas.
        spans = [
            (start + len(sequence), start)
            for sequence in self.stop_sequences
            if (start := self._buffered_text.find(sequence)) >= 0
        ]
        if spans:
            self._buffered_text, self.is_stopped = self._buffered_text[: min(spans)[1]], True
        self.flush_text(max(map(len, self.stop_sequences), default=1) - 1)


def _compute_prefix_hashes(messages: Sequence[Message]) -> list[bytes]:
    """Hash every prefix of `messages`, so that only a client that has the conversation can restore its searches."""
    hasher = hashlib.sha256()
    hashes = []
    for message in messages:
        hasher.update(json.dumps([message["role"], message["content"].strip()]).encode())
        hashes.append(hasher.digest())
    return hashes


def _count_message_tokens(messages: Sequence[Message]) -> int:
    return sum(estimate_token_count(message["content"]) for message in messages)
