"""Dropping old results from a full context, in sampling, training and at endpoints."""

from random import Random

import pytest

import searchtune
from searchtune.agent.loop import Agent
from searchtune.agent.tools.search import SearchTool
from searchtune.inference.policy import TokenPolicy
from searchtune.models.chat.context import DROPPED_RESULT
from searchtune.settings.agent import AgentSettings
from searchtune.settings.training import RlSettings
from searchtune.training.rl.loss_weights import LossWeighting
from searchtune.types import Completion, Group, Score, SearchResult
from searchtune.utils.concurrency import run_coroutine
from tests.support.agents import TASK, ScriptedSampler
from tests.support.fake_endpoint import FakeEndpoint, make_completion, make_error
from tests.support.models import format_search_call

SETTINGS = AgentSettings(budget=9)
QUERIES = ["a", "b", "c", "d", "e", "f"]


class LongPassageSearch:
    name = "long"

    async def search(self, query, count):
        return [SearchResult(query, query, " ".join([f"text-{query}"] * 30))]


class ResumableSampler(ScriptedSampler):
    """Continues a turn that `max_tokens` cut off, and records each completion."""

    def __init__(self, chat, turns, context_tokens):
        super().__init__(chat, turns, context_tokens)
        self.pending_turns = [[*chat.tokenizer.encode(turn, add_special_tokens=False), chat.end_id] for turn in turns]
        self.completions = []

    async def sample(self, request):
        assert len(request.prompt) + request.max_tokens <= self.context_tokens
        turn = self.pending_turns.pop(0)
        if remainder := turn[request.max_tokens :]:
            self.pending_turns.insert(0, remainder)
        self.requests.append(request)
        self.completions.append(turn[: request.max_tokens])
        return Completion(self.completions[-1], [-1.0] * len(self.completions[-1]))


def run_episode(chat, queries, context_tokens):
    sampler = ResumableSampler(chat, [*map(format_search_call, queries), "Answer: Paris"], context_tokens)
    agent = Agent(TokenPolicy(chat, sampler, 1.0, 8192), [SearchTool(LongPassageSearch(), SETTINGS)], SETTINGS)
    return run_coroutine(agent.run(TASK, Random(0))), sampler


@pytest.fixture
def full_length(chat):
    return len(run_episode(chat, QUERIES, 10**6)[0].tokens.ids)


def test_every_trained_token_has_the_context_that_it_was_sampled_in(chat, full_length):
    unlimited, _ = run_episode(chat, QUERIES, 10**6)
    split_turn_count = 0
    for context_tokens in range(full_length - 1, full_length * 3 // 4, -13):
        episode, sampler = run_episode(chat, QUERIES, context_tokens)
        assert (episode.messages, episode.length) == (unlimited.messages, unlimited.length)
        split_turn_count += len(sampler.requests) - len(episode.usage)
        score = Score(1, turn_advantages=[1, 2, 3, 4, 5, 6, 7])
        samples, _ = LossWeighting(RlSettings(length_divisor=1)).compute_loss_weights(
            [Group([episode] * 2, [score] * 2)]
        )
        samples = samples[: len(samples) // 2]
        assert len(samples) > 1
        trained = [sample.tokens.ids[: index + 1] for sample in samples for index in sample.tokens.completion_indices]
        assert trained == [
            request.prompt + ids[: index + 1]
            for request, ids in zip(sampler.requests, sampler.completions, strict=True)
            for index in range(len(ids))
        ]
        expected = [number / 2 for number, usage in enumerate(episode.usage, 1) for _ in range(usage.output_tokens)]
        assert [weight for sample in samples for weight in sample.weight] == expected
    assert split_turn_count


def test_an_episode_that_fits_is_one_segment(chat, full_length):
    assert len(run_episode(chat, QUERIES, full_length)[0].tokens.segments) == 1


def test_the_older_half_is_dropped_in_sampling_and_in_sft(chat, full_length):
    episode, _ = run_episode(chat, QUERIES, full_length - 60)
    text = chat.tokenizer.decode(episode.tokens.ids)
    assert [query for query in QUERIES if f"text-{query}" in text] == ["d", "e", "f"]
    assert text.count(DROPPED_RESULT) == 3
    schemas = [SearchTool(None, SETTINGS).schema]
    [tokens] = chat.iterate_episodes_reversed(episode.messages, schemas, full_length - 60)
    assert [segment.ids for segment in tokens.segments] == [segment.ids for segment in episode.tokens.segments]


def test_a_dropped_result_can_be_retrieved_again_without_cost(chat, full_length):
    episode, _ = run_episode(chat, [*QUERIES, "a", "f"], full_length - 60)
    *_, dropped_result, kept_result = (message["content"] for message in episode.messages if message["role"] == "tool")
    assert "text-a" in dropped_result and "text-f" not in kept_result
    assert episode.redundant_turns == [7]


def test_the_latest_result_is_never_dropped(chat):
    length = len(run_episode(chat, ["a"], 10**6)[0].tokens.ids)
    assert run_episode(chat, ["a"], length - 60)[0].stop_reason == "context_limit"


@pytest.mark.parametrize(
    "message", ["This model's maximum context length is 9 tokens", "the request exceeds the available context size"]
)
def test_an_endpoint_that_reports_a_full_context_gets_fewer_results(message):
    def reply_within_context(body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        if len(results) - results.count(DROPPED_RESULT) > 2:
            return make_error(400, message=message)
        if len(results) == 3:
            return make_completion(f"Answer: {results.count(DROPPED_RESULT)} dropped")
        function = {"name": "search_web", "arguments": f'{{"query": "{QUERIES[len(results)]}"}}'}
        return make_completion(None, "tool_calls", tool_calls=[{"id": "1", "type": "function", "function": function}])

    with FakeEndpoint(reply_within_context) as endpoint:
        episode = searchtune.ask("Why?", "fake:m", LongPassageSearch(), grading=endpoint.get_service_settings())
    assert episode.response == "Answer: 2 dropped"
