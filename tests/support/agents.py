"""A scripted sampler and an in-memory search backend, for running the real agent loop in tests."""

import asyncio
from random import Random

from searchtune.agent.loop import Agent
from searchtune.agent.tools.search import SearchTool
from searchtune.inference.policy import TokenPolicy
from searchtune.settings.agent import AgentSettings
from searchtune.types import Completion, SearchResult, Task

TASK = Task("t", [{"role": "user", "content": "Capital of France?"}], ["Paris"])


class ScriptedSampler:
    """Returns `turns` (text or token ids) in order, and then repeats the last one."""

    def __init__(self, chat, turns, context_tokens=100_000):
        self.chat = chat
        self.turns = turns
        self.context_tokens = context_tokens
        self.requests = []

    async def sample(self, request):
        turn = self.turns[min(len(self.requests), len(self.turns) - 1)]
        self.requests.append(request)
        token_ids = self.chat.tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
        token_ids = [*token_ids, self.chat.end_id][: request.max_tokens]
        return Completion(token_ids, [-1.0] * len(token_ids))


class FakeSearch:
    """Returns one passage. The query "hang" never returns, and "fail" raises a connection error."""

    name = "fake"

    def __init__(self, text="Paris is the capital."):
        self.text = text
        self.queries = []

    async def search(self, query, count):
        self.queries.append(query)
        if query == "hang":
            await asyncio.Event().wait()
        if query == "fail":
            raise ConnectionError("https://example.invalid/?key=secret")
        return [SearchResult("p", "France", self.text)]


def run_scripted_episode(chat, turns, search=None, context_tokens=100_000, task=TASK, **agent_settings):
    """Run scripted turns through the agent loop. Returns the episode and the sampler."""
    settings = AgentSettings(**agent_settings)
    sampler = ScriptedSampler(chat, turns, context_tokens)
    policy = TokenPolicy(chat, sampler, 1.0, settings.max_tokens)
    agent = Agent(policy, [SearchTool(search or FakeSearch(), settings)], settings)
    return asyncio.run(agent.run(task, Random(0))), sampler
