"""The `ask` command: one question or an interactive chat, streamed to the terminal."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.text import Text

from searchtune.cli.app import FLATTEN, AgentModelOption, SearchOption, app
from searchtune.cli.output import sanitize_text
from searchtune.settings.inference import AskSettings
from searchtune.types import Message, StopReason
from searchtune.utils.errors import RunError
from searchtune.utils.logging import console
from searchtune.utils.seeds import create_rng

if TYPE_CHECKING:
    from searchtune.agent.streaming import AgentResponse, Responder, StreamEvent

RESET_COMMAND = "/new"


@app.command(name="ask", sort_key=7)
def ask_questions(
    question: Annotated[str | None, Parameter(help="Unset: chat interactively, one question per line.")] = None,
    /,
    *,
    model: AgentModelOption,
    search: SearchOption,
    settings: Annotated[AskSettings, FLATTEN] = AskSettings(),
) -> None:
    """Ask an agent questions, and stream its searches and reply."""
    from searchtune.commands.ask import build_question_task, open_responder

    questions = _read_questions() if question is None else [build_question_task(question).question]
    history: list[Message] = []
    unanswered_count = 0
    # All questions share one event loop, so that the inference engine keeps its KV cache.
    with open_responder(model, search, settings) as responder, asyncio.Runner() as runner:
        for text in questions:
            if text == RESET_COMMAND:
                history = []
                continue
            try:
                response, history = runner.run(_answer_question(responder, text, history, settings.seed))
            except KeyboardInterrupt:
                if question or not sys.stdin.isatty():
                    raise
                console.print("\nStopped.")
                continue
            if failure_message := response.failure_message:
                if question:
                    raise RunError(failure_message)
                console.print(f"Error: {failure_message}", highlight=False)
                unanswered_count += 1
    if unanswered_count and not sys.stdin.isatty():
        raise RunError(f"questions without a complete answer: {unanswered_count}")


async def _answer_question(
    responder: "Responder", question: str, history: list[Message], seed: int
) -> tuple["AgentResponse", list[Message]]:
    """Print the reply, and return it with the updated `history`."""
    from searchtune.commands.ask import build_question_task

    task = build_question_task(question, history)
    printer = _StreamPrinter()
    response = await responder.generate_response(task, create_rng(seed, "ask"), listener=printer.print_event)
    if history and not response.text and response.episode.stop_reason is StopReason.CONTEXT_LIMIT:
        printer.print_status("The conversation exceeds the model's context length; dropping its older half.")
        dropped_turn_count = (len(history) + 2) // 4  # a turn is two messages
        return await _answer_question(responder, question, history[2 * dropped_turn_count :], seed)
    printer.print_footer(response, responder.settings.budget)
    return response, [*task.messages, {"role": "assistant", "content": response.text}] if response.text else history


def _read_questions() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (adds line editing and history to `input`)
        console.print(
            f"Type a question. {RESET_COMMAND} clears the history, Ctrl-C stops a reply, and Ctrl-D exits.",
            highlight=False,
        )
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("\n? " if is_interactive and sys.stdout.isatty() else "").strip():
                yield line


class _StreamPrinter:
    """Writes the reply to stdout and everything else to stderr."""

    def __init__(self) -> None:
        self._has_partial_line = False

    def print_event(self, event: "StreamEvent") -> None:
        if isinstance(event, str):
            print(sanitize_text(event), end="", flush=True)
            self._has_partial_line = True
        elif isinstance(event, list):
            for source in event:
                self.print_status(
                    f"  [{source.rank}] {source.get_field('title')}: {source.get_field('text')}", truncate=True
                )
        else:
            self.print_status(f"> {event.name} {json.dumps(event.arguments, ensure_ascii=False)}")

    def print_status(self, line: str, truncate: bool = False) -> None:
        if self._has_partial_line and sys.stdout.isatty():
            console.print()
        self._has_partial_line = False
        text = Text(sanitize_text(line), style="dim")
        if truncate and console.is_terminal:
            text.truncate(console.width, overflow="ellipsis")
        console.print(text, soft_wrap=True)

    def print_footer(self, response: "AgentResponse", budget: int) -> None:
        self._has_partial_line = False
        if response.text:
            print(flush=True)
        self._print_sources(response)
        episode = response.episode
        if episode.response and budget and not episode.calls:
            self.print_status("The model did not search. If it is not trained to, add --agent.search-first.")

    def _print_sources(self, response: "AgentResponse") -> None:
        """List the cited sources, or all retrieved sources if the reply cites none."""
        from searchtune.rewards.graders.citations import parse_citation_markers

        cited = response.resolve_citations(
            [citation for marker in parse_citation_markers(response.text) for citation in marker]
        )
        cited_sources = [source for source in response.earlier_sources + response.sources if source in cited]
        ranks_by_label: dict[str, str] = {}
        for source in cited_sources or response.sources:
            label_parts = dict.fromkeys((source.get_field("title"), source.get_field("url") or source.get_field("id")))
            label = " - ".join(filter(None, label_parts))
            ranks_by_label[label] = ranks_by_label.get(label, "") + f"[{source.rank}]"
        if ranks_by_label:
            self.print_status("Sources cited:" if cited_sources else "Sources read:")
        for label, ranks in ranks_by_label.items():
            self.print_status(f"  {ranks} {label}")
