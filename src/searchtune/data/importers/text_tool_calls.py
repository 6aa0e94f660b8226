"""Converts tool calls that other trainers write as text, with tags or ReAct labels, to structured tool calls."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from searchtune.agent.tools.search import build_search_schema
from searchtune.data.importers.messages import is_trained, parse_messages, parse_tool_call, strip_tag_instructions
from searchtune.settings.agent import AgentSettings
from searchtune.types import Message, Row, ToolSchema
from searchtune.utils.errors import InputError
from searchtune.utils.readers.cells import decode_field
from searchtune.utils.readers.nesting import decode_call_json
from searchtune.utils.text import contains_phrase

MAX_ANSWER_WORDS = 12  # a longer final reply is prose, not the answer alone
MAX_STEPS = 5000  # thoughts, calls and results per conversation

_SEARCH_SCHEMA = build_search_schema(AgentSettings())
_SEARCH_TOOL_NAMES = {"search", "web_search", "google_search", "search_web", "wikipedia_search", "retrieve"}
_STEP_KIND_ALIASES = {
    **dict.fromkeys(("tool_response", "information", "observation"), "result"),
    **dict.fromkeys(("final answer", "finish"), "answer"),
    "thought": "think",
}
_STEP_TAG = re.compile(
    r"<(think|tool_call|search|answer|tool_response|information|result)>(.*?)(?:</\1>|\Z)", re.DOTALL
)
_RESULT_TAG = re.compile(r"<(tool_response|information|result)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_REACT_LABEL = re.compile(r"^(Thought|Action|Observation|Final Answer)(?: \d+)?:", re.MULTILINE)
_REACT_ACTION = re.compile(r"(\w+)\[(.*)\]|(\w+)\s+Action Input:(.*)", re.DOTALL)
_REACT_MARKER = re.compile(r"^Action(?: \d+)?: *\w+(?:\[|\s+Action Input:)", re.MULTILINE)
_TAG_FORMAT_MARKER = re.compile(r"</(?:tool_call|search)>\s*<(?:tool_response|information|result)>|</think>\s*<answer>")
_RESULT_SEPARATOR = "\n=======\n"


@dataclass
class ImportedConversation:
    messages: list[Message]
    tools: list[ToolSchema] | None = None
    answer: str | None = None
    """The short final answer, if the conversation was converted from text calls and has one."""
    failed: bool = False
    """Whether the original environment marked the final answer as wrong."""


def convert_text_calls(
    messages: list[Message], tools: list[ToolSchema], answers: Sequence[str]
) -> ImportedConversation | None:
    """Return None if `messages` has no text tool calls, or already has structured ones."""
    first_reply_index = next(
        (index for index, message in enumerate(messages) if message["role"] == "assistant"), len(messages)
    )
    text = "\n".join(message["content"] for message in messages[first_reply_index:])
    has_text_calls = (
        _TAG_FORMAT_MARKER.search(text) or _REACT_MARKER.search(text) or any(map(_ends_with_call, messages))
    )
    if not has_text_calls or any("tool_calls" in message for message in messages):
        return None
    return _TextCallConverter(answers).convert_messages(messages, tools)


def get_tool_name(tool: ToolSchema) -> Any:
    return tool["function"].get("name") or tool["function"].get("name_for_model")


@dataclass
class _TextCallConverter:
    """Converts one conversation. System messages are dropped, since they describe the text format."""

    answers: Sequence[str]
    conversation: ImportedConversation = field(default_factory=lambda: ImportedConversation([]))
    _pending_calls: list[Row] = field(default_factory=list)
    _step_count: int = 0

    def convert_messages(self, messages: list[Message], tools: list[ToolSchema]) -> ImportedConversation:
        for message in messages:
            role, text = message["role"], message["content"]
            if role == "assistant":
                for kind, body in _split_steps(text):
                    self._add_step(kind, body)
                    if kind != "result" and not is_trained(message):
                        self._ensure_assistant_message()["weight"] = 0
            elif self.conversation.messages and (results := _extract_results(text, role, bool(self._pending_calls))):
                for result in results:
                    self._add_result(result)
            elif role == "user":
                self.conversation.messages.append({"role": "user", "content": strip_tag_instructions(text)})
        for call in self._pending_calls:
            self._convert_search(call, _get_queries(call))
        self.conversation.messages = parse_messages(self.conversation.messages)
        self.conversation.tools = _build_tool_schemas(self.conversation.messages, tools)
        return self.conversation

    def _ensure_assistant_message(self) -> Message:
        """Return the last message, after appending an empty assistant message if it has another role."""
        if not self.conversation.messages or self.conversation.messages[-1]["role"] != "assistant":
            self.conversation.messages.append({"role": "assistant", "content": ""})
        return self.conversation.messages[-1]

    def _add_step(self, kind: str, text: str) -> None:
        self._step_count += 1
        if self._step_count > MAX_STEPS:
            raise InputError(f"over the limit of {MAX_STEPS:,} thoughts, calls and results for one conversation")
        if kind == "result":
            self._add_result(text)
        elif kind in ("think", "text", "answer"):
            if kind == "answer":
                text = self._format_final_answer(text)
            message = self._ensure_assistant_message()
            key = "reasoning_content" if kind == "think" else "content"
            message[key] = f"{message.get(key, '')}\n\n{text}".strip()
        else:
            call = parse_tool_call(
                _decode_call(text) if kind == "tool_call" else {"name": kind, "arguments": {"query": text}}
            )
            if self._pending_calls and "tool_calls" not in self._ensure_assistant_message():
                raise InputError("a new turn makes a call before the last turn's calls have all had their results")
            self._ensure_assistant_message().setdefault("tool_calls", []).append(call)
            self._pending_calls.append(call)

    def _format_final_answer(self, text: str) -> str:
        if "\n" not in text and len(text.split()) <= MAX_ANSWER_WORDS:
            self.conversation.answer = text
            return f"Answer: {text}"
        gold_answer = next((answer for answer in self.answers if contains_phrase(text, answer)), None)
        return f"{text}\n\nAnswer: {gold_answer}" if gold_answer else text

    def _add_result(self, text: str) -> None:
        """A multi-query search becomes one call per query, if `text` splits into as many results."""
        if not self._pending_calls:
            self.conversation.failed |= text.endswith("reward = False")  # the environment's verdict on the final answer
            return
        call = self._pending_calls.pop(0)
        queries = _get_queries(call)
        results = text.split(_RESULT_SEPARATOR) if len(queries) > 1 else [text]
        if len(results) == len(queries):
            self._convert_search(call, queries)
        else:
            results = [text]
        self.conversation.messages += [{"role": "tool", "content": result.strip()} for result in results]

    def _convert_search(self, call: Row, queries: list[str]) -> None:
        """Replace `call` with one call to the agent's search tool per query."""
        if queries:
            messages = reversed(self.conversation.messages)
            calls = next(message["tool_calls"] for message in messages if "tool_calls" in message)
            index = calls.index(call)
            name = _SEARCH_SCHEMA["function"]["name"]
            calls[index : index + 1] = [
                parse_tool_call({"name": name, "arguments": {"query": query}}) for query in queries
            ]


def _ends_with_call(message: Message) -> bool:
    """A call need not have a tagged result: function-calling datasets often end on the call."""
    text: str = message["content"]
    # <search> is also an HTML element, so it counts only after reasoning or as the entire message.
    is_search = (
        text.endswith("</search>") and (text.startswith("<search>") or "</think>" in text) and "<search>" in text
    )
    return message["role"] == "assistant" and (is_search or (text.endswith("</tool_call>") and "<tool_call>" in text))


def _get_queries(call: Row) -> list[str]:
    """Return [] if `call` is not a search."""
    arguments = call["function"]["arguments"]
    value = next(iter(arguments.values())) if len(arguments) == 1 else None
    queries: list[Any] = value if isinstance(value, list) else [value]
    is_search = call["function"]["name"].lower() in _SEARCH_TOOL_NAMES and all(
        isinstance(query, str) for query in queries
    )
    return queries if is_search else []


def _split_steps(text: str) -> Iterator[tuple[str, str]]:
    """Split assistant text into (kind, body). A kind other than think, text, answer or result is a tool call."""
    is_react = not _STEP_TAG.match(text) and _REACT_LABEL.search(text)
    pieces = (_REACT_LABEL if is_react else _STEP_TAG).split(text)
    steps = [("text", pieces[0])]
    if is_react:
        steps += zip(pieces[1::2], pieces[2::2], strict=True)
    else:
        for tag, body, trailing_text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            steps += [(tag, body), ("text", trailing_text)]
    for kind, body in steps:
        if kind == "Action":
            if not (action := _REACT_ACTION.fullmatch(body.strip())):
                raise InputError(f"expected an action such as search[query], not {body.strip()[:60]!r}")
            kind = action[1] or action[3]
            body = action[2] or action[4] or ""
        kind = _STEP_KIND_ALIASES.get(kind.lower(), kind.lower())
        if body.strip() or kind == "result":
            yield kind, body.strip()


def _extract_results(text: str, role: str, has_pending_calls: bool) -> list[str]:
    """Return the tool results in a non-assistant message. Tags and labels inside a result are not parsed as steps."""
    if _RESULT_TAG.match(text):
        return [body.strip() for _, body in _RESULT_TAG.findall(text)]
    if (label := _REACT_LABEL.match(text)) and label[1] == "Observation":
        return [text[label.end() :].strip()]
    return [text] if role == "tool" or (has_pending_calls and role == "user") else []


def _decode_call(text: str) -> Any:
    with suppress(ValueError):
        return decode_call_json(decode_field(text))  # Hermes also writes calls as Python literals
    return None


def _build_tool_schemas(messages: list[Message], declared_tools: list[ToolSchema]) -> list[ToolSchema] | None:
    """Return the schemas of the called tools, or None if only search is called, so that the agent's schema applies."""
    calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    declared_functions = {get_tool_name(tool): tool["function"] for tool in declared_tools}
    other_functions = {}
    for call in calls:
        if (name := call["name"]) != _SEARCH_SCHEMA["function"]["name"]:
            function = declared_functions.get(name, {})
            inferred_parameters = {"type": "object", "properties": {argument: {} for argument in call["arguments"]}}
            other_functions[name] = {
                "name": name,
                "description": function.get("description") or function.get("description_for_model", ""),
                "parameters": function.get("parameters", inferred_parameters),
            }
    return (
        [_SEARCH_SCHEMA, *({"type": "function", "function": tool} for tool in other_functions.values())]
        if other_functions
        else None
    )
