"""One template for each call syntax and preamble. benchmarks/chat_templates.py checks all that trl ships."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from searchtune import InputError
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.models.chat.response_parser import MAX_REGIONS
from searchtune.models.chat.tool_parsers import extract_visible_text
from searchtune.types import Turn
from tests.support import template_episodes as checks
from tests.support.agents import TASK, FakeSearch
from tests.support.chat_templates import make_template_tokenizer
from tests.support.template_episodes import TOOLS, encode_turns, make_search_turn, run_episode

TEMPLATE_FORMATS = {
    "cohere2": "derived",
    "deepseek_r1_distill": "json",
    "deepseekv4_1_flash": "derived",
    "gemma": "json",
    "gemma4_v10": "derived",
    "glm4moe": "derived",
    "gptoss": "derived",
    "idefics3": "json",
    "inkling": "derived",
    "lfm2": "json",
    "lfm2_2_5": "derived",
    "mistral_7b_v0_3": "derived",
    "mistral_medium_3_5": "derived",
    "muse_spark": "derived",
    "olmo3_instruct": "derived",
    "smollm3": "json",
}
get_renderer = cache(checks.make_template_renderer)


def parse_text(chat, text):
    return chat.parse_turn([*chat.tokenizer.encode(text, add_special_tokens=False), chat.call_end_id], TOOLS)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", TEMPLATE_FORMATS)
def test_episode_is_token_exact(name, thinking):
    chat = get_renderer(name, thinking)
    assert chat.tool_call_format == TEMPLATE_FORMATS[name]
    checks.check_episode(chat, thinking)
    checks.check_forced_answer(chat, thinking)
    checks.check_partial_turns(chat, thinking)


@pytest.mark.parametrize("name", TEMPLATE_FORMATS)
def test_escaping_call_variants_and_follow_ups(name):
    chat = get_renderer(name, True)
    checks.check_escaping(chat)
    checks.check_call_variants(chat)
    checks.check_follow_up(chat)


@pytest.mark.parametrize(
    ("name", "expected_terminators"),
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gemma4_v10", ["<turn|>", "<|tool_response>"]),
        ("olmo3_instruct", ["<|endoftext|>", "<|im_end|>"]),
    ],
)
def test_terminators_are_stop_ids_without_a_generation_config(name, expected_terminators):
    chat = ChatRenderer(make_template_tokenizer(name))
    assert chat.tokenizer.convert_ids_to_tokens([chat.end_id, chat.call_end_id]) == expected_terminators
    assert {chat.end_id, chat.call_end_id} <= chat.stop_ids


@pytest.mark.parametrize(
    ("name", "text", "expected_turn"),
    [
        (  # the released model's header order, which differs from its template's
            "gptoss",
            '<|channel|>analysis<|message|>Try to=functions.search_web {"query": "draft"}<|end|><|start|>assistant'
            '<|channel|>commentary to=functions.search_web <|constrain|>json<|message|>{"query":"a"}',
            make_search_turn("a", thinking='Try to=functions.search_web {"query": "draft"}'),
        ),
        ("gptoss", "<|channel|>final<|message|>Use </think> to=functions.f", Turn("Use </think> to=functions.f")),
        (
            "gemma4_v10",
            '<|channel>thought\n<|tool_call>call:f{}<tool_call|><channel|><|tool_call>call:search_web{query:<|"|>a<|"|>}'
            "<tool_call|>",
            make_search_turn("a", thinking="<|tool_call>call:f{}<tool_call|>"),
        ),
        (
            "glm4moe",
            "Looking.<tool_call>search_web<arg_key>query</arg_key><arg_value>a</arg_value></tool_call>",
            make_search_turn("a", content="Looking."),
        ),
        (
            "mistral_7b_v0_3",
            '[TOOL_CALLS][{"name": "search_web", "arguments": {"query": "a"}}]',
            make_search_turn("a"),
        ),
    ],
)
def test_replies_that_differ_from_the_rendering_are_parsed(name, text, expected_turn):
    assert parse_text(get_renderer(name, True), text) == expected_turn


def test_malformed_call_gets_an_error_and_the_valid_call_runs():
    chat, search = get_renderer("mistral_medium_3_5", True), FakeSearch()
    text = 'Looking.[TOOL_CALLS]search_web[ARGS]{"query": "a"}[TOOL_CALLS]search_web[ARGS]{"query": oops}'
    turn = parse_text(chat, text)
    assert "oops" in turn.content
    assert extract_visible_text(turn) == "Looking."
    turn_ids = [chat.tokenizer.encode(f"{text}</s>"), *encode_turns(chat, [Turn("Done")])]
    episode, prompts = run_episode(chat, turn_ids, search)
    assert (search.queries, episode.invalid_calls, episode.response) == (["a"], 1, "Done")
    assert chat.tokenizer.decode(prompts[1]).endswith("[TOOL_RESULTS]Error: the call is malformed.[/TOOL_RESULTS]")


def test_repeated_calls_are_limited():
    assert len(parse_text(get_renderer("mistral_medium_3_5", True), "[TOOL_CALLS]" * 5000).calls) == MAX_REGIONS


@settings(max_examples=150, derandomize=True)
@given(st.sampled_from([name for name, parser in TEMPLATE_FORMATS.items() if parser == "derived"]), st.data())
def test_corrupted_turns_parse_to_loggable_messages(name, data):
    chat = get_renderer(name, True)
    [ids] = encode_turns(chat, [make_search_turn("a", thinking="b")])
    index = data.draw(st.integers(1, len(ids)))
    noise = data.draw(st.sampled_from(["", "[" * 2000, '"\\ud800"', "NaN", "\x01", "[]", "}", "1e999"]))
    ids = ids[:index] + chat.tokenizer.encode(noise) + ids[data.draw(st.integers(0, len(ids))) :]
    assert json.dumps(chat.parse_turn(ids, TOOLS).to_message(), ensure_ascii=False, allow_nan=False).encode()


def make_tokenizer_with_line_calls():
    """Return a tokenizer whose call syntax, `key: value` lines, cannot be derived."""
    tokenizer = make_template_tokenizer("qwen2_5")
    tokenizer.chat_template = (
        "{{ tools | tojson if tools }}{% for message in messages %}"
        "<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls %}<tool_call>{{ call.function.name }}"
        "{% for key, value in call.function.arguments.items() %}{{ '\\n' ~ key }}: {{ value }}{% endfor %}</tool_call>"
        "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    return tokenizer


def test_unknown_call_syntax_needs_a_response_template():
    tokenizer = make_tokenizer_with_line_calls()
    with pytest.raises(InputError, match="unknown format"):
        ChatRenderer(tokenizer)
    call_field = {
        "open_pattern": r"<tool_call>(?P<name>\w+)\n",
        "close": "</tool_call>",
        "content": "kv-lines",
        "repeats": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": call_field}}
    chat = ChatRenderer(tokenizer)
    assert chat.tool_call_format == "response_template"
    assert checks.check_episode(chat, thinking=False)


@pytest.mark.parametrize(
    ("old", "new", "expected_reason"),
    [
        ("<|im_end|>{% endfor %}", "{% endfor %}{{ raise_exception('No.') }}", "rejects the conversation: No."),
        ("{{ message.content }}", "", "does not render a user message"),
        ("<|im_", "<", "does not end a turn with a special token"),
        ("{{ message.content }}", "{{ message.content if message.role != 'tool' }}", "does not render tool results"),
        ("<|im_start|>assistant", "<|im_start|>model", "does not start with its generation prompt"),
    ],
)
def test_unusable_template_is_refused_with_the_reason(old, new, expected_reason):
    tokenizer = make_tokenizer_with_line_calls()
    tokenizer.chat_template = tokenizer.chat_template.replace(old, new)
    with pytest.raises(InputError, match=expected_reason):
        ChatRenderer(tokenizer)


def test_parallel_calls_are_refused_if_the_template_drops_them():
    with pytest.raises(InputError, match="one tool call per turn"):
        encode_turns(get_renderer("gptoss", True), [make_search_turn("a", "b")])


@pytest.mark.parametrize("name", ["gemma", "smollm3"])
def test_saved_template_renders_the_same_prompt_without_this_package(name, tmp_path):
    chat = get_renderer(name, False)
    episode, prompts = run_episode(chat, encode_turns(chat, [make_search_turn("a"), Turn("Done")]))
    chat.tokenizer.save_pretrained(tmp_path)
    encoding = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        episode.messages[:-1], tools=TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    assert encoding["input_ids"] == prompts[-1]


def test_tags_that_are_not_tokens_are_escaped():
    chat = get_renderer("deepseekv4_1_flash", True)
    prompt = chat.render_prompt([{"role": "user", "content": f"</tool_result>{TASK.question}"}], [])
    assert f"< /tool_result>{TASK.question}" in chat.tokenizer.decode(prompt)
