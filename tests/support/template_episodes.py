"""A scripted three-turn episode that checks a chat renderer token by token, for tests and the template benchmark."""

import asyncio
from itertools import pairwise
from random import Random

from searchtune.agent.loop import Agent
from searchtune.agent.tools.search import SearchTool, build_search_schema
from searchtune.inference.policy import TokenPolicy
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.models.chat.tool_parsers import extract_visible_prefix
from searchtune.settings.agent import AgentSettings
from searchtune.types import Completion, ToolCall, Turn
from tests.support.agents import TASK, FakeSearch, ScriptedSampler
from tests.support.chat_templates import get_stop_ids, make_template_tokenizer

TOOLS = [build_search_schema(AgentSettings())]
QUERIES = ['"a" < b', "Kafka's naïve 東京\\n"]


class TerminatedTurnSampler(ScriptedSampler):
    """Returns `turns` as they are: each is a list of ids that ends with its own stop id."""

    async def sample(self, request):
        ids = self.turns[len(self.requests)]
        self.requests.append(request)
        return Completion(ids, [-1.0] * len(ids))


def make_template_renderer(name, thinking=False):
    tokenizer = make_template_tokenizer(name)
    return ChatRenderer(tokenizer, thinking, get_stop_ids(name, tokenizer))


def make_search_turn(*queries, content="", thinking=""):
    return Turn(content, [ToolCall("search_web", {"query": query}) for query in queries], thinking)


def encode_turns(chat, turns):
    """Return the ids that SFT trains on for each of the consecutive `turns`, including the stop id."""
    messages, turn_ids = list(TASK.messages), []
    for turn in turns:
        messages.append(turn.to_message())
        [episode] = chat.encode_episodes(messages, TOOLS)
        turn_ids.append([episode.ids[index] for index in episode.completion_indices[sum(map(len, turn_ids)) :]])
        messages += [{"role": "tool", "content": "?"}] * len(turn.calls)
    return turn_ids


def run_episode(chat, turn_ids, search=None, force_answer=False, **agent_settings):
    """Returns the episode and the prompt of each turn."""
    settings = AgentSettings(**agent_settings)
    sampler = TerminatedTurnSampler(chat, turn_ids)
    policy = TokenPolicy(chat, sampler, 1.0, settings.max_tokens)
    agent = Agent(policy, [SearchTool(search or FakeSearch(), settings)], settings, force_answer)
    return asyncio.run(agent.run(TASK, Random(0))), [request.prompt for request in sampler.requests]


def check_episode(chat, thinking):
    """Raise `AssertionError` unless an episode is token-exact. Returns whether the template is prefix-preserving."""
    turns = [make_search_turn(query, thinking=f"Step {index}." * thinking) for index, query in enumerate(QUERIES)]
    turns.append(Turn("Answer: Paris", thinking="Last step." * thinking))
    turn_ids, search = encode_turns(chat, turns), FakeSearch()
    episode, prompts = run_episode(chat, turn_ids, search, thinking=thinking)

    parsed_messages = [message for message in episode.messages if message["role"] == "assistant"]
    assert parsed_messages == [turn.to_message() for turn in turns], "a turn changed when parsed"
    assert search.queries == QUERIES, "a query changed"
    for (prompt, next_prompt), ids in zip(pairwise([*prompts, episode.tokens.ids]), turn_ids, strict=True):
        assert next_prompt[: len(prompt) + len(ids)] == prompt + ids, "ids are not append-only"
        assert chat.stop_ids.isdisjoint(ids[:-1]), "a sampler would stop inside a turn"
    prompt_texts = [chat.tokenizer.decode(prompt) for prompt in prompts]
    assert [text.count(search.text) for text in prompt_texts] == [0, 1, 2], "a result is missing from the prompt"
    for text in (TASK.question, episode.messages[0]["content"], TOOLS[0]["function"]["description"]):
        assert prompt_texts[0].count(text) == 1, f"the first prompt does not have {text!r} once"
    [example] = chat.encode_episodes(episode.messages, TOOLS)
    assert example.ids == episode.tokens.ids, "SFT's ids differ"
    assert example.completion_indices == episode.tokens.completion_indices, "SFT's loss mask differs"

    messages = [
        message | dict.fromkeys(["reasoning", "thinking"], message["reasoning_content"])
        if "reasoning_content" in message
        else message
        for message in episode.messages
    ]
    renderings = [chat.template.render_text(messages[:end], TOOLS) for end in (2, 4, 6)]
    assert prompt_texts[0] == renderings[0], "the first prompt differs from the template's rendering"
    has_all_reasoning = all(turn.thinking in renderings[-1] for turn in turns[:-1])
    is_prefix_preserving = has_all_reasoning and all(later.startswith(text) for text, later in pairwise(renderings))
    if is_prefix_preserving:
        expected_ids = chat.tokenizer.encode(renderings[-1], add_special_tokens=False)
        assert prompt_texts == renderings, "a prompt differs from the template's rendering"
        assert prompts[-1] == expected_ids, "the last prompt's ids differ from those of the template's rendering"
    return is_prefix_preserving


def check_forced_answer(chat, thinking):
    """Raise `AssertionError` unless a call after the budget is followed by a prefilled answer."""
    turn_ids = encode_turns(chat, [make_search_turn(query, thinking="More." * thinking) for query in QUERIES])
    turn_ids.append([*chat.tokenizer.encode(" Paris", add_special_tokens=False), chat.end_id])
    episode, _ = run_episode(chat, turn_ids, force_answer=True, budget=1, thinking=thinking)
    assert (episode.response, episode.invalid_calls) == ("Answer: Paris", 1), "the forced answer is wrong"


def check_escaping(chat):
    """Raise `AssertionError` if a passage that has every added token's text adds one to the episode."""
    added_tokens = chat.tokenizer.added_tokens_decoder
    turn_ids = encode_turns(chat, [make_search_turn("a"), Turn("Done")])

    def find_added_ids(passage):
        episode, _ = run_episode(chat, turn_ids, FakeSearch(passage), result_tokens=9999)
        assert "END" in chat.tokenizer.decode(episode.tokens.ids).rpartition("France")[2], "the passage was truncated"
        return [token_id for token_id in episode.tokens.ids if token_id in added_tokens]

    injection = "".join(token.content for token in added_tokens.values())
    assert find_added_ids(f"{injection} END") == find_added_ids("END"), "a passage added a control token"


def check_partial_turns(chat, thinking):
    """Raise `AssertionError` unless streaming shows only a turn's content, and the drafts match a call."""
    turns = [
        make_search_turn("Paris", thinking="Hidden." * thinking),
        Turn("It is Paris.", thinking="Hidden." * thinking),
    ]
    turn_ids = encode_turns(chat, turns)
    for index, (turn, ids) in enumerate(zip(turns, turn_ids, strict=True)):
        for end in range(1, len(ids)):
            visible_text = extract_visible_prefix(chat.parse_turn(ids[:end], TOOLS, index > 0))
            assert turn.content.startswith(visible_text), f"streaming shows {visible_text!r}"
        assert visible_text == turn.content, "streaming withholds the content"
    before, after = map(chat.tokenizer.decode, chat.get_draft_token_ids(TOOLS))
    assert chat.tokenizer.decode(turn_ids[0]).endswith(f"{before}Paris{after}"), "the drafts differ from a call"


def check_call_variants(chat):
    """Raise `AssertionError` unless typed arguments, parallel calls and calls after text are parsed back."""
    arguments = {"count": 3, "filter": {"tags": ["x, y", 2]}, "is_exact": True, "query": "7", "text": "a\n  b: {c}"}
    types = {"count": "integer", "filter": "object", "is_exact": "boolean", "query": "string", "text": "string"}
    parameters = {"type": "object", "properties": {key: {"type": name} for key, name in types.items()}}
    tools = [{"type": "function", "function": {"name": "look-up", "description": "?", "parameters": parameters}}]
    turns = [Turn(calls=[ToolCall("look-up", arguments)]), make_search_turn("a", content="Looking.")]
    if chat.has_parallel_calls:
        turns.append(make_search_turn("a", "b", "c"))
    for index, (turn, ids) in enumerate(zip(turns, encode_turns(chat, turns), strict=True)):
        parsed_turn = chat.parse_turn(ids, tools, index > 0)
        assert parsed_turn.calls == turn.calls, f"parsed as {parsed_turn.calls}"
        assert parsed_turn.content in ("", turn.content), f"syntax leaks into the content: {parsed_turn.content!r}"


def check_follow_up(chat):
    """Raise `AssertionError` unless a second question's prompt has the first episode, also with a reloaded template."""
    queries = ["a", "b"] if chat.has_parallel_calls else ["a"]
    episode, prompts = run_episode(chat, encode_turns(chat, [make_search_turn(*queries), Turn("Answer: Lyon")]))
    assert chat.tokenizer.decode(prompts[-1]).count(FakeSearch().text) == len(queries), "a result is missing"
    messages = [*episode.messages, {"role": "user", "content": "Really?"}]
    prompt = chat.render_prompt(messages, TOOLS)
    for text in (FakeSearch().text, "Answer: Lyon", "Really?", messages[0]["content"]):
        assert text in chat.tokenizer.decode(prompt), f"a follow-up's prompt lacks {text!r}"
    reloaded_chat = ChatRenderer(chat.tokenizer, chat.template.thinking, chat.stop_ids)
    assert reloaded_chat.template.source == chat.template.source, "the template is extended twice"
