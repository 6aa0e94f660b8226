"""The `ask` command: runs one episode for a user's question."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from searchtune.agent.streaming import Responder, StreamListener
from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.search import open_search
from searchtune.models.client import Services
from searchtune.search.base import Search
from searchtune.settings.inference import AskSettings
from searchtune.types import Message, Task, Trajectory
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.seeds import create_rng


def ask(
    question: str, model: PathLike, search: PathLike | Search, listener: StreamListener | None = None, **settings: Any
) -> Trajectory:
    """Run one episode and return its trajectory, whose `response` is the reply.

    `listener` receives text, tool calls and sources as they are produced. `settings` are the fields of `AskSettings`.
    """
    ask_settings = AskSettings.parse(settings)
    tasks = [build_question_task(question)]
    with open_responder(model, search, ask_settings) as responder:
        rng = create_rng(ask_settings.seed, "ask")
        [response] = map_concurrently(
            lambda task: responder.generate_response(task, rng, listener=listener), tasks, max_concurrency=1
        )
        return response.episode


def build_question_task(question: str, history: Sequence[Message] = ()) -> Task:
    if not question.strip():
        raise InputError("the question is empty")
    content = question.encode(errors="replace").decode().strip()  # replaces lone surrogates
    return Task("ask", [*history, {"role": "user", "content": content}])


@contextmanager
def open_responder(model: PathLike, search: PathLike | Search, settings: AskSettings) -> Iterator[Responder]:
    # `ask` and `serve` have no output directory for the spending ledger.
    with TemporaryDirectory(ignore_cleanup_errors=True) as ledger_directory:
        backend = open_search(search, live=True)
        services = Services(settings.grading, Path(ledger_directory))
        loader = AgentLoader(model, settings.agent, settings.runtime, services)
        yield loader.load_responder(backend, settings.temperature)
