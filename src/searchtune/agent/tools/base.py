"""The tool protocol and the types of tool outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from searchtune.types import SearchResult, Task, ToolSchema


class InvalidCallError(Exception):
    """A tool call has invalid arguments. The message is shown to the policy."""


@dataclass(frozen=True)
class Hit:
    result: SearchResult
    """The backend's untruncated result."""
    excerpt_text: str
    """The excerpt of `result.text` that the policy saw."""
    first_rank: int | None = None
    """The rank of an earlier hit that showed this excerpt. The policy is then shown a pointer to it."""


@dataclass(frozen=True)
class RetrievedSource:
    """A hit with its rank in the conversation and the number of the call that retrieved it."""

    rank: int
    call_number: int
    hit: Hit

    def get_field(self, name: str) -> str:
        """Return a result template field on one line, so that a passage cannot imitate an additional result."""
        fields = vars(self.hit.result) | {"rank": self.rank, "text": self.hit.excerpt_text}
        return " ".join(str(fields[name] or "").split())


@dataclass(frozen=True)
class ToolOutput:
    text: str
    hits: list[Hit] = field(default_factory=list)
    render_hits: Callable[[int], str] | None = None
    """Maps the rank of the first hit to the output text."""
    error: Literal["invalid", "failure"] | None = None
    """Set by the agent loop: the policy made an invalid call, or the tool's service failed."""

    @property
    def result_ids(self) -> list[str]:
        return [hit.result.id for hit in self.hits]

    def render_text(self, first_rank: int) -> str:
        """Ranks continue across calls, so that a citation such as [7] identifies one result."""
        return self.render_hits(first_rank) if self.render_hits else self.text


class Tool(Protocol):
    @property
    def schema(self) -> ToolSchema: ...

    async def call(self, arguments: dict[str, Any], task: Task, sources: Sequence[RetrievedSource] = ()) -> ToolOutput:
        """`sources` are the results of the episode's earlier turns. Raise `InvalidCallError` for invalid arguments."""


def build_tool_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    function = {"name": name, "description": description, "parameters": {"type": "object"} | parameters}
    return {"type": "function", "function": function}
