"""The chat server on loopback, with a scripted sampler and search backend."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import openai
import pytest

from searchtune import RunError, SearchResult
from searchtune.agent.streaming import Responder
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.inference.policy import TokenPolicy
from searchtune.serve.chat import create_chat_app
from searchtune.serve.server import create_listener, create_server
from searchtune.settings.agent import AgentSettings
from searchtune.settings.inference import ServeSettings
from tests.support.agents import ScriptedSampler
from tests.support.models import format_search_call

MARKUP = '<img src=x onerror="window.ran=1">'
ROUTE = "/v1/chat/completions"


class StreamingSampler(ScriptedSampler):
    async def sample(self, request):
        result = await super().sample(request)
        for end in range(1, len(result.ids) if request.on_token_ids else 0):
            request.on_token_ids(result.ids[:end])
        return result


class EchoSearchSampler(StreamingSampler):
    """Searches for the user's message, then cites the first result."""

    async def sample(self, request):
        last = self.chat.tokenizer.decode(request.prompt).split("<|im_start|>user\n")[-1].partition("<|im_end|>")[0]
        self.turns = [f"Paris [1] {MARKUP}" if "<tool_response>" in last else "Looking. " + format_search_call(last)]
        return await super().sample(request)


class BlockingSearch:
    name = "library"

    def __init__(self):
        self.release = threading.Event()
        self.blocked_count = 0

    async def search(self, query, count):
        if query.startswith("broke"):
            raise RunError(f"the credit is spent ({query})")
        if query == "block":  # blocks the event loop, as a forward pass does
            self.blocked_count += 1
            self.release.wait(20)
        if query == "wait":
            self.blocked_count += 1
            try:
                while not self.release.is_set():
                    await asyncio.sleep(0.005)
            finally:
                self.blocked_count -= 1
        return [
            SearchResult("a", "France", "Paris is the capital.", "https://example.org/france"),
            SearchResult("b", MARKUP, MARKUP, "javascript:window.ran=1"),
        ]


def build_responder(sampler, search):
    agent = AgentSettings(result_template="[{rank}] {text}")
    return Responder(TokenPolicy(sampler.chat, sampler, 0, agent.max_tokens), Toolbox(agent).build_tools(search), agent)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_listening(url):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", httpx2.URL(url).port)) == 0


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def create_completion(client, *texts, **fields):
    return client.chat.completions.create(model="any", messages=build_messages(*texts), **fields)


def get_text_deltas(chunks):
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]


@pytest.fixture
def start_server(chat):
    """Starts a server on loopback, by default with an `EchoSearchSampler` and a `BlockingSearch`."""
    with ExitStack() as stack:

        def launch_server(responder=None, key="", log=None, **options):
            sampler, search = EchoSearchSampler(chat, [], 4000), BlockingSearch()
            listener = stack.enter_context(create_listener("127.0.0.1", 0))
            server = create_server(
                create_chat_app(responder or build_responder(sampler, search), ServeSettings(**options), key, log)
            )
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()

            def stop_server():
                search.release.set()
                server.should_exit = True
                thread.join()

            stack.callback(stop_server)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=key or "x", max_retries=0))
            http = stack.enter_context(httpx2.Client(base_url=url, timeout=20))
            return SimpleNamespace(url=url, client=client, http=http, sampler=sampler, search=search, stop=stop_server)

        yield launch_server
