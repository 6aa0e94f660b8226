"""Splitting a trajectory's messages into the prompt, the generated text and the retrieved sources."""

from searchtune.models.chat.tool_parsers import extract_visible_text
from searchtune.rewards.graders.citations import RetrievedSources, extract_shown_passages
from searchtune.types import Message, ToolCall, Trajectory, Turn


def count_prompt_messages(messages: list[Message]) -> int:
    """Count the messages up to the last user turn. The agent loop adds no user turn, so these are the task's."""
    return max((index for index, message in enumerate(messages, 1) if message["role"] == "user"), default=0)


def get_generated_turns(messages: list[Message]) -> list[Message]:
    return messages[count_prompt_messages(messages) :]


def get_result_ids(messages: list[Message]) -> list[str]:
    """Return the ids of all search results, in rank order."""
    return [result_id for message in messages for result_id in message.get("result_ids", [])]


def get_retrieved_sources(trajectory: Trajectory) -> RetrievedSources:
    messages = trajectory.messages
    return RetrievedSources(
        get_result_ids(messages),
        "\n".join(message["content"] for message in messages if message["role"] != "assistant"),
        extract_shown_passages(messages),
        [message["content"] for message in messages if message["role"] == "tool" and not message.get("result_ids")],
    )


def get_visible_text(trajectory: Trajectory) -> str:
    """Return the generated text that a user would see: it includes text around tool calls, and excludes thinking."""
    return join_assistant_text(trajectory.messages)


def get_claim_text(trajectory: Trajectory) -> str:
    """Return the visible text of an answered episode without its malformed calls, which state no claim."""
    *call_turns, _ = (message for message in get_generated_turns(trajectory.messages) if message["role"] == "assistant")
    texts = (extract_visible_text(Turn(message["content"], [ToolCall()])) for message in call_turns)
    return "\n\n".join(filter(None, [*texts, trajectory.response]))


def join_assistant_text(messages: list[Message]) -> str:
    contents = (message["content"] for message in get_generated_turns(messages) if message["role"] == "assistant")
    return "\n\n".join(filter(None, contents))
