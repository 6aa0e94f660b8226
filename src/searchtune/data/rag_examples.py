"""Converts tool-calling demonstrations to the retrieve-then-answer format, to train a RAG baseline on the same data."""

from searchtune.agent.loop import LAST_TURN_NOTICE, SEARCH_FIRST_TEMPLATE
from searchtune.agent.tools.search import NO_RESULTS
from searchtune.types import Message


def convert_to_rag(messages: list[Message]) -> list[Message]:
    """Remove the tool calls, and move each question's results into its user message.

    The results of all searches are kept in order, so that every answer keeps its evidence and its citation numbers.
    """
    converted: list[Message] = []
    outputs: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            outputs.append(message["content"].removesuffix(f"\n{LAST_TURN_NOTICE}"))
        elif not message.get("tool_calls"):
            if outputs and converted[-1]["role"] == "user":
                content = SEARCH_FIRST_TEMPLATE.format(
                    results=_join_results(outputs), question=converted[-1]["content"]
                )
                converted[-1] = converted[-1] | {"content": content}
            converted.append(message)
            outputs = []
    return converted


def _join_results(outputs: list[str]) -> str:
    """An error or an empty result is kept only if no call returned more, as a single search would show it."""
    results = [output for output in outputs if output != NO_RESULTS and not output.startswith("Error: ")]
    return "\n".join(results or outputs[-1:])
