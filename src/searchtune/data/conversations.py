"""Reads SFT conversations, and adds the system prompt and tool schemas that the agent loop would use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from searchtune.agent.loop import prepend_system_prompt
from searchtune.agent.tools.search import build_search_schema
from searchtune.data.importers.layouts import unwrap_entries
from searchtune.data.importers.messages import is_trained
from searchtune.data.importers.trajectories import FAILED_TRAJECTORY_REASON, get_gold_answers, pop_conversation
from searchtune.data.rag_examples import convert_to_rag
from searchtune.settings.agent import AgentSettings
from searchtune.types import Message, Row, ToolSchema
from searchtune.utils.errors import InputError
from searchtune.utils.files import check_format_version
from searchtune.utils.logging import logger
from searchtune.utils.readers.cells import decode_field
from searchtune.utils.readers.formats import read_rows

FORMAT_VERSION = 1  # of the fields that `data demos` adds to a row
PAIR_FIELD = "pair_id"


@dataclass(frozen=True)
class Transcript:
    """One SFT conversation."""

    messages: list[Message]
    tools: list[ToolSchema] | None
    budget: int | None
    agent: AgentSettings | None
    """The settings that a demonstration was recorded with."""
    extra: Row = field(default_factory=dict)
    """The row's fields other than `messages` and `tools`."""

    def apply_agent_settings(
        self, agent: AgentSettings, schemas: list[ToolSchema] | None = None
    ) -> tuple[list[Message], list[ToolSchema]]:
        """Return the messages with the system prompt of `agent`, and the tool schemas.

        The schemas are `self.tools`, falling back to `schemas` and then to the search tool. With
        `agent.search_first` there are none, and the messages are in the RAG format."""
        call_count = sum(message["role"] == "tool" for message in self.messages)
        budget = max(agent.budget, call_count) if self.budget is None else self.budget
        recorded_agent = self.agent or agent.model_copy(update={"search_first": False})
        recorded_prompt = recorded_agent.format_system_prompt(budget)
        messages = [
            message | {"content": message["content"].removeprefix(recorded_prompt).strip()}
            if message["role"] == "system"
            else message
            for message in self.messages
        ]
        if agent.search_first:
            return convert_to_rag(prepend_system_prompt(messages, agent.format_system_prompt(budget))), []
        if not self.tools:
            recorded_tool_name = (self.agent or AgentSettings()).tool_name
            messages = [_rename_tool_calls(message, recorded_tool_name, agent.tool_name) for message in messages]
        return prepend_system_prompt(messages, agent.format_system_prompt(budget)), self.tools or schemas or [
            build_search_schema(agent)
        ]


def read_conversations(path: Path) -> list[Transcript]:
    transcripts = list(chain.from_iterable(read_rows(path, _parse_entries)))
    failed_count = transcripts.count(None)
    if failed_count:
        logger.warning(f"{path}: dropped {failed_count:,} {FAILED_TRAJECTORY_REASON}")
    if len(transcripts) == failed_count:
        raise InputError(f"{path}: no conversations")
    return [transcript for transcript in transcripts if transcript]


def infer_agent_settings(transcripts: Sequence[Transcript]) -> AgentSettings:
    """Return the first recorded agent settings, with `thinking` enabled if any message has `reasoning_content`."""
    settings = next((transcript.agent for transcript in transcripts if transcript.agent), AgentSettings())
    has_reasoning = any("reasoning_content" in message for transcript in transcripts for message in transcript.messages)
    return AgentSettings.parse(settings.dump_explicit() | {"thinking": True}) if has_reasoning else settings


def parse_conversation(row: Row) -> Transcript | None:
    """Return None for a trajectory that its dataset marks as failed."""
    field_names = ", ".join(row)
    conversation = pop_conversation(row, get_gold_answers(row))
    if conversation is None:
        raise InputError(f"a conversation needs `messages`; this row's fields are: {field_names}")
    messages = conversation.messages
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if not any(map(is_trained, messages)):
        cause = ", as each has `weight` 0" if messages else ""
        raise InputError(f"`messages` has no assistant message to train on{cause}")

    budget = _parse_integer(row.get("budget"))
    agent = decode_field(row.get("agent"))
    version = row.get("format_version")
    if agent not in (None, "") and version not in (None, ""):
        check_format_version("the demonstration", {"format_version": _parse_integer(version)}, FORMAT_VERSION)
    transcript = Transcript(
        messages,
        conversation.tools,
        budget,
        AgentSettings.parse(agent, "`agent`") if isinstance(agent, dict) else None,
        {name: value for name, value in row.items() if name != "tool_calls"},
    )
    return None if conversation.failed else transcript


def serialize_conversation(transcript: Transcript) -> Row:
    row: Row = {"messages": transcript.messages}
    if transcript.tools:
        row["tools"] = transcript.tools
    return row | transcript.extra


def _parse_entries(row: Row) -> list[Transcript | None]:
    transcripts = []
    for entry in unwrap_entries(row):
        with entry.prefix_errors():
            transcripts.append(parse_conversation(entry.row))
    return transcripts


def _parse_integer(value: object) -> int | None:
    """Accepts "5.0", since pandas writes an integer column that has nulls as floats."""
    return int(float(str(value))) if re.fullmatch(r"\d{1,4}(\.0)?", str(value)) else None


def _rename_tool_calls(message: Message, old_name: str, new_name: str) -> Message:
    calls = [
        call | {"function": call["function"] | {"name": new_name}} if call["function"]["name"] == old_name else call
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
