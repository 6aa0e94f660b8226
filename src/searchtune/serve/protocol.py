"""The OpenAI chat completions protocol: parses requests into tasks, and serializes responses and stream chunks."""

import re
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlencode
from uuid import uuid4

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from searchtune.agent.streaming import AgentResponse, StreamEvent
from searchtune.agent.tools.base import RetrievedSource
from searchtune.rewards.graders.citations import CITATION_MARKER, parse_citation_markers
from searchtune.serve.server import HttpError
from searchtune.types import Row, StopReason, Task

TRUNCATED_STOP_REASONS = (StopReason.TOKEN_LIMIT, StopReason.CONTEXT_LIMIT)
MAX_STOP_SEQUENCES = 16
MAX_STOP_CHARS = 200
_HTTP_URL = re.compile(r"https?://", re.IGNORECASE)
# Other values are rejected: ignoring them would silently change the meaning of the request.
_UNSUPPORTED_FIELD_DEFAULTS: dict[str, Any] = {"n": 1, "logprobs": False, "response_format": {"type": "text"}}


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is accepted")
    return "\n".join(part["text"] for part in content)


def _to_stop_sequences(stop: Any) -> Any:
    sequences = stop if isinstance(stop, list) else [stop]
    return [sequence for sequence in sequences if sequence not in (None, "")]


def _check_tool_choice(tool_choice: Any) -> Any:
    if tool_choice not in (None, "auto", "none"):
        raise ValueError('must be "auto" or "none"; the agent never calls client tools')
    return tool_choice


def _drop_client_tool_turns(messages: Any) -> Any:
    """A front end keeps another model's calls and their results in the history when the user switches models."""
    if not isinstance(messages, list):
        return messages
    history = [
        message
        for message in messages[:-1]
        if not (isinstance(message, dict) and (message.get("role") == "tool" or message.get("tool_calls")))
    ]
    return history + messages[-1:]


def parse_json_body[Body: BaseModel](body_class: type[Body], body: bytes) -> Body:
    try:
        return body_class.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise _build_field_error(".".join(map(str, first_error["loc"])) or "body", first_error["msg"]) from None


_ToolChoice = Annotated[str | None, BeforeValidator(_check_tool_choice)]


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_text_parts)] = ""


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletionRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: Annotated[list[_ChatMessage], Field(min_length=1), BeforeValidator(_drop_client_tool_turns)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
        Field(max_length=MAX_STOP_SEQUENCES),
        BeforeValidator(_to_stop_sequences),
    ] = []
    tool_choice: _ToolChoice = None
    function_call: _ToolChoice = None
    budget: Annotated[int, Field(ge=0)] | None = None

    @classmethod
    def parse_body(cls, body: bytes, max_budget: int) -> Self:
        request = parse_json_body(cls, body)
        for name, default in _UNSUPPORTED_FIELD_DEFAULTS.items():
            if (request.model_extra or {}).get(name) not in (None, default):
                raise _build_field_error(name, "is not supported; the agent returns one text reply")
        if request.messages[-1].role != "user" or not request.messages[-1].content.strip():
            raise _build_field_error("messages", "the last message must have the role `user` and non-empty text")
        if (request.budget or 0) > max_budget:
            raise _build_field_error("budget", f"this server allows at most {max_budget}")
        return request

    def to_task(self) -> Task:
        messages = [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content.strip()}
            for message in self.messages
        ]
        return Task("request", messages, extra={"tool_choice": self.tool_choice})


@dataclass(frozen=True)
class ChatCompletionBuilder:
    """Serializes one reply, complete or in chunks. Fields outside OpenAI's schema go under `searchtune`."""

    model: str
    passage_endpoint: str
    """The absolute URL that serves a passage by id; empty unless the search backend is a local index."""
    accepts_feedback: bool
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def build_completion(self, response: AgentResponse) -> Row:
        message = {"role": "assistant", "content": response.text, "annotations": _build_annotations(response)}
        choice = {"index": 0, "message": message, "finish_reason": _get_finish_reason(response)}
        metadata = {"usage": _compute_usage(response), "searchtune": self._build_episode_metadata(response)}
        return self._build_envelope("chat.completion", choice) | metadata

    def build_first_chunk(self) -> Row:
        return self._build_chunk({"role": "assistant", "content": ""})

    def build_event_chunk(self, event: StreamEvent) -> Row:
        if isinstance(event, str):
            return self._build_chunk({"content": event})
        if isinstance(event, list):
            return self._build_chunk({}) | {
                "searchtune": {"found": [self._serialize_source(source) for source in event]}
            }
        return self._build_chunk({}) | {"searchtune": {"call": {"name": event.name, "arguments": event.arguments}}}

    def build_final_chunks(self, response: AgentResponse, request: ChatCompletionRequest) -> list[Row]:
        annotations = _build_annotations(response)
        delta = {"annotations": annotations} if annotations else {}
        chunks = [
            self._build_chunk(delta, _get_finish_reason(response))
            | {"searchtune": self._build_episode_metadata(response)}
        ]
        if request.stream_options and request.stream_options.include_usage:
            chunks.append(self._build_chunk({}) | {"choices": [], "usage": _compute_usage(response)})
        return chunks

    def _build_chunk(self, delta: Row, finish_reason: str | None = None) -> Row:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._build_envelope("chat.completion.chunk", choice)

    def _build_envelope(self, object_type: str, choice: Row) -> Row:
        return {"model": self.model, "id": self.id, "created": self.created, "object": object_type, "choices": [choice]}

    def _build_episode_metadata(self, response: AgentResponse) -> Row:
        return {
            "stop_reason": response.episode.stop_reason,
            "calls": response.episode.calls,
            "failures": response.episode.failures,
            "sources": self.serialize_sources(response),
            "accepts_feedback": self.accepts_feedback,
        }

    def serialize_sources(self, response: AgentResponse) -> list[Row]:
        """Return the sources of this reply, after those of earlier replies that it cites."""
        markers = parse_citation_markers(response.text)
        cited_ranks = {source.rank for marker in markers for source in response.resolve_citations(marker)}
        sources = [*(source for source in response.earlier_sources if source.rank in cited_ranks), *response.sources]
        return [self._serialize_source(source) | {"cited": source.rank in cited_ranks} for source in sources]

    def _serialize_source(self, source: RetrievedSource) -> Row:
        result = source.hit.result
        link = None
        if _HTTP_URL.match(result.url or ""):
            link = result.url
        elif self.passage_endpoint:
            link = f"{self.passage_endpoint}?{urlencode({'id': result.id})}"
        fields = {"id": result.id, "title": result.title, "url": result.url, "link": link}
        return {"number": source.rank, **fields, "text": source.hit.excerpt_text}


def _build_field_error(name: str, cause: str) -> HttpError:
    return HttpError(400, "invalid_request", f"`{name}`: {cause.removeprefix('Value error, ')}")


def _get_finish_reason(response: AgentResponse) -> str:
    return "length" if response.episode.stop_reason in TRUNCATED_STOP_REASONS else "stop"


def _compute_usage(response: AgentResponse) -> Row:
    turns = [turn for turn in response.episode.usage if turn]
    input_tokens = sum(turn.input_tokens for turn in turns)
    output_tokens = sum(turn.output_tokens for turn in turns)
    return {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }


def _build_annotations(response: AgentResponse) -> list[Row]:
    prose_markers = parse_citation_markers(response.text)  # excludes brackets inside code
    return [
        {
            "type": "url_citation",
            "url_citation": {
                "start_index": match.start(),
                "end_index": match.end(),
                "title": result.title,
                "url": result.url,
            },
        }
        for match in CITATION_MARKER.finditer(response.text)
        for marker in parse_citation_markers(match[0])
        if marker in prose_markers
        for result in (source.hit.result for source in response.resolve_citations(marker))
        if _HTTP_URL.match(result.url or "")
    ]
