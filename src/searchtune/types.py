"""Data types shared by all stages, and the policy and sampler protocols."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from random import Random
from typing import Any, Literal, Protocol, TypedDict

Row = dict[str, Any]

Message = dict[str, Any]
"""A chat message in the OpenAI format, except that a call's `arguments` is a dict."""

ToolSchema = dict[str, Any]


@dataclass(frozen=True)
class Task:
    id: str
    messages: list[Message]
    answers: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    """The row's other fields, such as `gold_ids`."""
    rubrics: list[dict[str, Any]] = field(default_factory=list)
    """Criteria for the response, each with a `type` that `searchtune.rewards.graders.rubrics` defines."""
    answerable: bool = True
    """If False, the evidence cannot be retrieved, and abstaining is correct."""

    @property
    def question(self) -> str:
        return str(self.messages[-1]["content"])

    @property
    def may_call(self) -> bool:
        return self.extra.get("tool_choice") != "none"

    @property
    def hidden_ids(self) -> list[str]:
        """Ids of the passages that are excluded from this task's search results."""
        return list(self.extra.get("hidden_ids", []))

    @property
    def gold_ids(self) -> list[str]:
        return list(self.extra.get("gold_ids") or ())

    @property
    def is_labelled(self) -> bool:
        return bool(self.answers or self.rubrics or not self.answerable)

    @property
    def is_chat(self) -> bool:
        """Whether the task is graded only by rubrics."""
        return self.answerable and not self.answers


@dataclass(frozen=True)
class SearchResult:
    id: str
    title: str
    text: str
    url: str | None = None
    score: float = 0.0


class StopReason(StrEnum):
    ANSWERED = "answered"
    EMPTY = "empty"
    OVER_BUDGET = "over_budget"
    TOKEN_LIMIT = "token_limit"
    CONTEXT_LIMIT = "context_limit"
    MODEL_FAILED = "model_failed"


class Grade(StrEnum):
    CORRECT = "correct"
    INCORRECT = "incorrect"
    ABSTAINED = "abstained"
    UNGRADED = "ungraded"


@dataclass
class TokenSequence:
    """The token ids of an episode. Sampled ids are never re-tokenized."""

    ids: list[int] = field(default_factory=list)
    completion_indices: list[int] = field(default_factory=list)
    """The indices in `ids` of the tokens that the policy generated."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's logprob of each completion token; empty for a demonstration."""
    routes: list[Any] = field(default_factory=list)
    """If recorded, the sampler's MoE expert ids: one [positions, layers, experts] array per turn."""
    versions: list[int] = field(default_factory=list)
    """With asynchronous rollouts, the policy version (training step count) that sampled each completion token."""
    earlier_segments: list["TokenSequence"] = field(default_factory=list)
    """The sequence before each time that results were dropped from a full context. It is append-only in between."""

    @property
    def segments(self) -> list["TokenSequence"]:
        """The sequences to train on. Each completion token is a completion in one, after the context that it had."""
        return [*self.earlier_segments, replace(self, earlier_segments=[])] if self.earlier_segments else [self]

    @property
    def completion_count(self) -> int:
        return sum(len(segment.completion_indices) for segment in self.segments)

    def start_segment(self) -> None:
        if self.completion_indices:
            self.earlier_segments.append(replace(self, earlier_segments=[]))
        self.ids, self.completion_indices, self.logprobs, self.routes, self.versions = [], [], [], [], []

    def append_completion(self, ids: list[int]) -> None:
        self.completion_indices += range(len(self.ids), len(self.ids) + len(ids))
        self.ids += ids


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    """Included in `input_tokens`, as is `cache_write_tokens`."""
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    """Included in `output_tokens`."""


@dataclass
class Trajectory:
    task: Task
    budget: int
    messages: list[Message]
    tokens: TokenSequence = field(default_factory=TokenSequence)
    stop_reason: StopReason = StopReason.EMPTY
    calls: int = 0
    """The number of tool calls, including those that were not executed."""
    invalid_calls: int = 0
    """Policy errors: malformed, unknown or over-budget calls, and calls whose arguments made a tool raise."""
    failures: int = 0
    """Calls that failed because of an outage or a timeout. An episode with any is ungraded."""
    timeouts: int = 0
    usage: list[Usage | None] = field(default_factory=list)
    """Billed token counts per turn, including the history. None if the endpoint did not report them."""
    redundant_turns: list[int] = field(default_factory=list)
    """The index of each turn with a call that was invalid, was a repeat, or showed nothing new."""

    @property
    def response(self) -> str:
        """The final response without its reasoning; empty if the episode was truncated."""
        return str(self.messages[-1]["content"]) if self.stop_reason is StopReason.ANSWERED else ""

    @property
    def length(self) -> int:
        return max(1, self.tokens.completion_count or sum(usage.output_tokens for usage in self.usage if usage))

    def summary(self) -> dict[str, Any]:
        """The fields common to every `rollouts.jsonl`."""
        names = ("budget", "stop_reason", "calls", "invalid_calls", "failures", "timeouts", "length", "messages")
        return {"task_id": self.task.id} | {name: getattr(self, name) for name in (*names, "redundant_turns")}


class RubricResult(TypedDict):
    rubric: str
    met: bool | None
    """None if the check raised an error or was skipped."""
    reason: str


@dataclass(frozen=True)
class SupportResult:
    """How far the passages that an episode was shown support its response."""

    score: float
    """From 0 to 1."""
    unsupported_sentences: list[str]
    """Exact substrings of the response."""
    citation_precision: float | None
    """The fraction of citations that support their sentence; None if there are no citations."""
    citation_recall: float | None
    """The fraction of claims that have a supporting citation."""


def serialize_support(support: SupportResult | None) -> Row:
    """Return the support fields of a saved row."""
    return {
        "support": support and support.score,
        "unsupported_sentences": support.unsupported_sentences if support else [],
        "citation_precision": support and support.citation_precision,
        "citation_recall": support and support.citation_recall,
    }


@dataclass(frozen=True)
class Verdict:
    grade: Grade
    """Correct only if the answer is correct and every rubric is met."""
    reason: str = ""
    answer_grade: Grade | None = None
    """The grade of the answer; None if the task has only rubrics."""
    rubric_grade: Grade | None = None
    """The grade of the rubrics; None if the task has none."""
    rubrics: list[RubricResult] = field(default_factory=list)
    judged: bool | None = None
    """Whether any request to a judge or custom grader returned a result; None if there was no request."""
    support: SupportResult | None = None
    """None if the response makes no claim, or if there are no passages to check it against."""

    def to_row(self) -> Row:
        return vars(self) | serialize_support(self.support)


@dataclass(frozen=True)
class Score:
    """One rollout's reward and its components. If it is ungraded, `base` and the other components are None."""

    base: int | None
    abstained: bool = False
    reference_length: float | None = None
    preference: float | None = None
    tool_baseline: int | None = None
    tool_penalty: float | None = None
    length_penalty: float | None = None
    reward: float | None = None
    advantage: float = 0.0
    terms: dict[str, float] = field(default_factory=dict)
    """The values of custom reward functions, by name."""
    reason: str = ""
    rubrics: list[RubricResult] = field(default_factory=list)
    judged: bool | None = None
    support: float | None = None
    unsupported_sentences: list[str] = field(default_factory=list)
    citation_precision: float | None = None
    citation_recall: float | None = None
    support_penalty: float | None = None
    """The reward lost to unsupported sentences and citation errors, apart from `length_penalty`."""
    evidence: float | None = None
    """The share of the task's evidence that was retrieved; None if the task has no known evidence."""
    turn_advantages: list[float] = field(default_factory=list)
    """`advantage` plus the per-turn credit. Empty if every turn has `advantage`."""


@dataclass(frozen=True)
class Group:
    """The rollouts of one prompt, with their scores."""

    rollouts: list[Trajectory]
    scores: list[Score]


@dataclass(frozen=True)
class Pair:
    """Two responses to one conversation, with a preference label."""

    messages: list[Message]
    a: str
    b: str
    label: Literal["a", "b", "tie"] | None = None
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """The parse error, if the call is malformed."""


@dataclass(frozen=True)
class Turn:
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    thinking: str = ""
    cut_off: StopReason | None = None
    dropped_count: int = 0
    """The number of tool messages, oldest first, that had been dropped from the context by the end of this turn."""

    def to_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        functions = [{"name": call.name, "arguments": call.arguments} for call in self.calls if not call.error]
        if functions:
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message


class Conversation(Protocol):
    usage: list[Usage | None]

    @property
    def tokens(self) -> TokenSequence:
        """Empty unless the policy exposes token ids."""

    async def generate_turn(self, messages: list[Message]) -> Turn:
        """Generate the next turn. `messages` are those added since the previous turn."""


class Policy(Protocol):
    def start_conversation(self, tools: list[ToolSchema], rng: Random, may_call: bool = True) -> Conversation:
        """If `may_call` is False, the budget is already 0; an endpoint also receives `tool_choice="none"`."""


@dataclass(frozen=True)
class SampleRequest:
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    draft_token_ids: Sequence[list[int]] = ()
    """Draft token sequences for speculative decoding, in their expected order. They never change the sample."""
    episode_key: int = 0
    """Equal for episodes with the same prefix, so that they are routed to the server that has it cached."""
    routes_start_index: int | None = None
    """Return the MoE expert ids from this token position on."""
    on_token_ids: Callable[[list[int]], None] | None = None
    """Streaming callback, which receives all ids sampled so far. A sampler may ignore it."""


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: Any = None
    versions: list[int] = field(default_factory=list)


class Sampler(Protocol):
    context_tokens: int

    async def sample(self, request: SampleRequest) -> Completion:
        """Sample up to and including a stop token, or up to `max_tokens`."""
