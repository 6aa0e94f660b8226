"""Seeded fuzzing of every parser. `FUZZ_ROUNDS=50 pytest tests/test_fuzz.py` runs 50 times as many cases."""

import asyncio
import gzip
import json
import os
import signal
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from random import Random

import pytest

import searchtune
from searchtune import Grade, InputError
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.data.conversations import parse_conversation, read_conversations, serialize_conversation
from searchtune.data.decontamination import find_overlapping_rows
from searchtune.data.pairs import read_pairs, serialize_pair
from searchtune.data.rubrics.constraints import read_constraints
from searchtune.data.synthesis.cloze import build_how_to_draft
from searchtune.data.synthesis.fact_extraction import parse_passage_facts
from searchtune.data.tasks import read_prompts, read_tasks, serialize_task
from searchtune.models.chat.tool_parsers import TOOL_PARSERS
from searchtune.models.client import Client, about_data
from searchtune.models.client.chat_completions import CHAT_COMPLETIONS
from searchtune.models.client.protocol import ChatRequest, Reply
from searchtune.models.client.responses import RESPONSES
from searchtune.rewards.graders.citations import RetrievedSources, extract_citations, find_fabricated_citations
from searchtune.rewards.graders.exact_match import ExactGrader, strip_answer_line
from searchtune.rewards.graders.fuzzy_match import grade_prose
from searchtune.rewards.graders.judge import AnswerForm
from searchtune.rewards.graders.rubrics import parse_rubric
from searchtune.settings.agent import AgentSettings
from searchtune.types import SearchResult, Task, Turn
from searchtune.utils.errors import ServiceError
from searchtune.utils.files import format_jsonl
from tests.support.agents import TASK
from tests.support.commands import write_rows

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
LONG_TEXT_CHARS = 200_000  # a linear parser takes under a second, and a quadratic one takes minutes
pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs signal.setitimer to stop a hang")


@contextmanager
def limit_cpu_time(case):
    """Fail on a hang, and add `case` to any error. The timer counts CPU time, so system load has no effect."""
    signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"hangs on {case!a:.600}"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 4)
    try:
        yield
    except Exception as error:
        error.add_note(f"on {case!a:.600}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def round_trip_json(value):
    """Every parsed value must be serializable in a JSONL log."""
    return json.loads(format_jsonl([{"value": value}]).encode())["value"]


TOOL_PARAMETERS = {"query": {"type": "string"}, "n": {"type": "array"}, "any": {}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TOOL_PARAMETERS}}}]
SOURCES = RetrievedSources(["p", "http://a.example/"], "http://a.example/ " * 500)
FORMAT_RUBRICS = [
    *({"type": "length", "unit": unit, "min": 1} for unit in ("words", "sentences", "lines", "paragraphs")),
    {"type": "contains", "text": "a a b"},
    {"type": "json", "keys": ["a"]},
]
MARKDOWN_RUBRICS = [{"type": "list"}, {"type": "table", "columns": ["a"]}]


def check_tool_parser(parser_name, template, text):
    content, calls = TOOL_PARSERS[parser_name](template.replace("…", text), TOOLS)
    round_trip_json(asdict(Turn(content, calls)))


def check_completion_parser(text):
    message = {"content": text, "tool_calls": [{"function": {"name": "f", "arguments": f'{{"a": {text}}}'}}]}
    round_trip_json(asdict(CHAT_COMPLETIONS.parse_turn({"choices": [{"message": message}]})))


def check_exact_grader(text):
    assert asyncio.run(ExactGrader().grade(TASK, strip_answer_line(text))) is not Grade.UNGRADED


def check_verdict_parser(text):
    assert json.loads(about_data("", response=text)[1]["content"]) == {"response": text}
    with pytest.raises(ServiceError):  # no combination of the fragments has a `reason`
        Client("judge", model=None, cache=None, reply_tokens=1)._parse_form(AnswerForm, Reply(Turn(text)))


def check_rubrics(rubrics, text):
    assert all(parse_rubric(rubric).check(text, SOURCES)["met"] is not None for rubric in rubrics)


def check_citation_parser(text):
    parsed_citations = extract_citations(text)
    assert set(find_fabricated_citations(text, SOURCES)) <= set(parsed_citations)
    assert all(isinstance(SOURCES.has_citation(citation), bool) for citation in parsed_citations)


def check_trajectory_parser(text):
    prefix = "<search>q</search><information>r</information>"
    for reply in (prefix + text, f"Action: search[q]\n{text}"):
        with suppress(InputError):
            row = {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]}
            conversation = parse_conversation(row)
            round_trip_json(conversation and serialize_conversation(conversation))


def check_decontamination(text):
    question = f"{text[:3000]}, a question of some length"
    short_task = Task("", [{"role": "user", "content": question}])
    long_task = Task("", [{"role": "user", "content": f"{text}, {question}"}])
    assert find_overlapping_rows([short_task, long_task], [long_task]) == [short_task, long_task]


def check_fact_extraction(text):
    parse_passage_facts(SearchResult("p", text, text))
    passage = SearchResult("p", "Ann Lee", f"Ann Lee is a {text}")
    parse_passage_facts(passage)
    build_how_to_draft(passage, type("Index", (), {"frequency": lambda word: 1, "holding": lambda *_: []}))


JSON_FRAGMENTS = ["[", "]", "{", "}", '"', '{"a":', ",", "1", "NaN", "1e999", '"\\ud83d"', " ", "[" * 500 + "]" * 500]
XML_FRAGMENTS = [
    "<parameter=",
    "<parameter=query>",
    "<parameter=n>",
    "</parameter>",
    "</function>",
    ">",
    "\n",
    " ",
    *JSON_FRAGMENTS[-3:],
]
ACCENTS = "\u0315\u0316"  # not in canonical order
PROSE_FRAGMENTS = [
    "Paris",
    " ",
    "\n",
    ", ",
    ". ",
    " or ",
    "not ",
    "1",
    "July ",
    "million ",
    "Answer:",
    "I don't know",
    "(",
    "巴",
]
TAG_FRAGMENTS = [
    "<think>a</think>",
    "<search>q</search>",
    "<result>r</result>",
    "<answer>",
    "<tool_call>",
    "</search>",
    " ",
]
REACT_FRAGMENTS = ["\nThought: a", "\nAction: search[q]", "\nObservation: r", "\nAction: finish[", "]"]
PARSERS = {
    "json call": (
        partial(check_tool_parser, "json", '<tool_call>{"name": "f", "arguments": {"a": …}}</tool_call>'),
        JSON_FRAGMENTS,
    ),
    "bare call": (partial(check_tool_parser, "bare_json", '{"name": "f", "parameters": {"a": …}}'), JSON_FRAGMENTS),
    "xml call": (partial(check_tool_parser, "xml", "<tool_call><function=f>…</function></tool_call>"), XML_FRAGMENTS),
    "call tags": (
        partial(check_tool_parser, "xml", "…"),
        ["<tool_call>", "</tool_call>", "<function=", "</function>", ">", " "],
    ),
    "completion": (check_completion_parser, [*JSON_FRAGMENTS, "<think>", "</think>", "\ud83d"]),
    "final answer": (
        check_exact_grader,
        ["Answer:", "<answer>", "*", ". ", " ", "\n", "[a:", "1,", "a.", ACCENTS, "\ufdfa"],
    ),
    "prose": (
        partial(grade_prose, "Who, Paris or Rome?", ["Paris", "14 July 1976", "Dr. Ann B. Lee", "1.5"]),
        PROSE_FRAGMENTS,
    ),
    "gold answer": (lambda text: grade_prose("Who?", [text], f"It is {text[:2000]}."), ["A ", "abc ", " ", "(", "1,"]),
    "verdict": (check_verdict_parser, ["```", "```json", '{"grade": "correct"}', "[", "<", "<a", "[A", " ", "correct"]),
    "shapes": (partial(check_rubrics, FORMAT_RUBRICS), ["a", "a ", " ", "\n", ".", ". A", "```", "[", "字", ACCENTS]),
    "markdown": (
        partial(check_rubrics, MARKDOWN_RUBRICS),
        ["- ", "1. a\n", "> ", "|a", "\n|-|\n", "[", "*a", "[a]: <\n", "a\n"],
    ),
    "citations": (
        check_citation_parser,
        ["[", "【a:b,a:", "1,", "a:", "]", "[9]", "http://a.example/", "`", '":', " "],
    ),
    "trajectory": (check_trajectory_parser, [*TAG_FRAGMENTS, *REACT_FRAGMENTS]),
    "overlap": (check_decontamination, ["a,", "a", ",", "\n", "ab" + ACCENTS]),
    "passage": (check_fact_extraction, [" ", "(", "or", "Ann ", "born in ", "1. ", ", ", "and was directed by ", "\n"]),
}


@pytest.mark.parametrize("name", PARSERS)
def test_parser_handles_random_fragment_sequences(name):
    parse, fragments = PARSERS[name]
    rng = Random(name)
    for _ in range(100 * ROUNDS):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 12)))
        with limit_cpu_time(text):
            parse(text)


@pytest.mark.parametrize("name", PARSERS)
def test_parser_handles_long_repetitive_text(name):
    """Repeats each fragment, and then random combinations of fragments after a random prefix."""
    parse, fragments = PARSERS[name]
    rng = Random(name)
    combinations = ["".join(rng.choices(fragments, k=rng.randint(2, 4))) for _ in range(10 * (ROUNDS - 1))]
    for unit in fragments + combinations:
        prefix = rng.choice(fragments) if unit in combinations else ""
        with limit_cpu_time([prefix, unit]):
            parse(prefix + unit * (LONG_TEXT_CHARS // len(unit) + 1))


JUNK_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    float("nan"),
    "",
    " ",
    "a",
    "[",
    "[1]",
    '["a"]',
    '{"a": 1}',
    "\0",
    "{'a'}",
]
JUNK_VALUES += [[], [[]], [None], ["a"], [1, "a"], [{}], [["a", "b"]], {}, {"a": 1}, {"text": 1}, {"role": "user"}]
JUNK_VALUES += [
    json.loads("[" * 600 + "]" * 600),
    "[" * 600 + "]" * 600,
    '{"a": ' * 600 + "1" + "}" * 600,
    '{"a": NaN}',
]


def mutate_value(value, rng):
    """A copy of `value` with one element replaced by junk, deleted or serialized as a string."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return json.dumps(value) if rng.random() < 0.1 else rng.choice(JUNK_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_value(copy[key], rng)
    return copy


@pytest.mark.parametrize("api", [CHAT_COMPLETIONS, RESPONSES], ids=lambda api: api.name)
def test_mutated_response_body_is_parsed_or_raises_service_error(api):
    function = {"name": "f", "arguments": {"query": "q"}}
    message = {"content": [{"type": "text", "text": "a"}], "reasoning": "b", "tool_calls": [{"function": function}]}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 2}}
    valid_body = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
    if api is RESPONSES:
        output = [
            {"type": "reasoning", "summary": [{"text": "b"}], "encrypted_content": "c"},
            {"type": "message", "content": [{"type": "output_text", "text": "a"}]},
            {"type": "function_call", "call_id": "d"} | function,
        ]
        valid_body = {"output": output, "status": "completed", "usage": {"input_tokens": 9, "output_tokens": 1}}
    rng = Random(0)
    for _ in range(1000 * ROUNDS):
        body = mutate_value(valid_body, rng)
        with limit_cpu_time(body), suppress(ServiceError):
            reply = Reply(api.parse_turn(body), api.parse_usage(body), None, api.extract_original(body))
            round_trip_json(api.build_body("m", ChatRequest([reply.to_message()], 1), None))
            assert Reply.from_dict(round_trip_json(asdict(reply))) == reply
            assert all(isinstance(call.name, str) for call in reply.turn.calls)
            assert not reply.usage or max(vars(reply.usage).values()) < 2**31  # the ledger's sums have 64 bits


def test_random_pattern_is_checked_or_rejected():
    fragments = [*"()[]|*+?\\^$a{}", "(?", "(?x)", "(?R)", "(?<=", "(?V1)", "{999}", " ", "{e<2}", "\\p{", "\\1"]
    rng = Random(0)
    for _ in range(500 * ROUNDS):
        pattern = "".join(rng.choices(fragments, k=rng.randint(1, 8)))
        with limit_cpu_time(pattern), suppress(InputError):
            assert parse_rubric({"type": "pattern", "pattern": pattern}).check("aaa b", None)["rubric"]


USER_MESSAGE = {"role": "user", "content": "Who wrote it?"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Ann"}
TOOL_CALL_MESSAGE = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "search_web", "arguments": '{"query": "q"}'}}],
}
TAGGED_RESPONSE = (
    '<tool_call>{"name": "visit", "arguments": {"url": "u"}}</tool_call><result>r</result><answer>Ann</answer>'
)
TASK_ROW = {"question": "Who wrote it?", "answer": "Ann"}
TASKS = [
    {
        "id": "a",
        "messages": [USER_MESSAGE],
        "answers": ["Ann"],
        "gold_ids": ["p"],
        "tool_choice": "auto",
        "answerable": True,
    },
    {"prompt": "Write.", "rubrics": ["Kind", {"type": "length", "max": 3}, {"type": "table", "columns": ["a"]}]},
    TASK_ROW | {"context": [["T", ["s"]]], "supporting_facts": [["T", 0]], "metadata": "{'answer_type': 'x'}"},
    TASK_ROW | {"answer_aliases": ["A"], "paragraphs": [{"title": "T", "paragraph_text": "s", "is_supporting": True}]},
    {
        "data": [
            {"title": "T", "paragraphs": [{"context": "s", "qas": [{"question": "Q", "answers": [{"text": "s"}]}]}]}
        ]
    },
    {"id": 1, "data_source": "nq", "prompt": [USER_MESSAGE], "reward_model": {"ground_truth": {"target": ["Ann"]}}},
    {"turns": ["Write.", "Again."], "reference": ["So."], "origin": {"command": "c"}, "format": "list"},
    {
        "prompt": "Write.",
        "instruction_id_list": ["keywords:frequency", "length_constraints:number_words"],
        "kwargs": [{"keyword": "a", "frequency": 2, "relation": "at least"}, {"num_words": 3, "relation": "less than"}],
    },
]
CONVERSATIONS = [
    {
        "messages": [USER_MESSAGE, TOOL_CALL_MESSAGE, {"role": "tool", "content": "r"}, ASSISTANT_MESSAGE],
        "budget": 2,
        "agent": {"results": 2},
    },
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "<think>a</think>b"}], "system": "S"},
    {
        "messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"content": TAGGED_RESPONSE}],
        "tools": [{"function": {"name": "visit"}}],
        "answer": [["Ann"]],
    },
    {"instruction": "Write.", "instances": [{"input": "x", "output": "y"}]},
]
PAIRS = [
    {"prompt": "Q", "a": "x", "b": "y", "label": "a"},
    {"prompt": [USER_MESSAGE], "chosen": [ASSISTANT_MESSAGE], "rejected": "\n\nHuman: Who wrote it?\n\nAssistant: y"},
    {"prompt": '["Q", "R"]', "response_a": ["x", None], "response_b": ["y", "z"], "winner_tie": 1},
    {"question": "Q", "prediction_1": "x", "prediction_2": "y", "prediction_3": "z", "preference": [0, 1, 2]},
]


def read_and_serialize_conversations(path):
    conversations = read_conversations(path)
    round_trip_json([conversation.apply_agent_settings(AgentSettings()) for conversation in conversations])
    return conversations


READERS = {
    "tasks": (TASKS + CONVERSATIONS, read_tasks, serialize_task),
    "prompts": (TASKS, read_prompts, serialize_task),
    "conversations": (CONVERSATIONS, read_and_serialize_conversations, serialize_conversation),
    "pairs": (PAIRS, partial(read_pairs, require_labels=True), serialize_pair),
}


def generate_mutated_files(samples, count, path):
    rng = Random(path.name)
    for number in range(count * ROUNDS):
        row = mutate_value(rng.choice(samples), rng)
        yield number, row, write_rows(path, [row if number % 3 else mutate_value(row, rng)])


@pytest.mark.parametrize("name", READERS)
def test_mutated_row_is_read_or_rejected_with_location(name, tmp_path):
    samples, reader, to_row = READERS[name]
    outcomes = set()
    assert all(reader(write_rows(tmp_path / "clean.jsonl", [row])) for row in samples)
    for _, row, path in generate_mutated_files(samples, 500, tmp_path / f"{name}.jsonl"):
        with limit_cpu_time(row):
            try:
                outcomes.add(bool(round_trip_json([to_row(record) for record in reader(path)])))
            except InputError as error:
                assert str(error).startswith(str(path))
                outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("command", ["import_data", "mix", "grade", "pairs"])
def test_command_processes_or_rejects_mutated_row(command, tmp_path):
    response_rows = [row | {"response": "Ann [1]", "result_ids": ["p"]} for row in (TASK_ROW, TASKS[0])]
    samples = {
        "import_data": TASKS + CONVERSATIONS + PAIRS,
        "mix": TASKS + CONVERSATIONS,
        "grade": response_rows,
        "pairs": PAIRS,
    }[command]
    success_count = 0
    for number, row, path in generate_mutated_files(samples, 100, tmp_path / f"{command}.jsonl"):
        with limit_cpu_time(row), suppress(InputError):
            getattr(searchtune, command)([path] if command == "mix" else path, tmp_path / f"{number}.jsonl")
            success_count += 1
    assert success_count == len(list(tmp_path.glob("[0-9]*.jsonl"))) > 0


def corrupt_bytes(data, rng):
    start = rng.randrange(len(data))
    insertion = rng.choice(
        [b"", b"\0", b"\xff", b'"', b"\n", b"\r", b",", b"=", b"[", b"{", b".", b"9" * 5000, b"[" * 5000]
    )
    return data[:start] + insertion + data[start + rng.choice([0, 1, 5, len(data)]) :]


RECIPE = 'model = "m"\n[data]\npassages = ["p.jsonl"]\ntest = "t"\n[rl]\nsteps = 2\nreward = {functions = ["f.py:f"]}\n'
FILES = {
    "recipe.toml": (RECIPE.encode(), read_recipe),
    "tasks.json": (json.dumps(TASKS[:2], indent=1).encode(), read_tasks),
    "tasks.jsonl.gz": (gzip.compress(format_jsonl(TASKS[:2]).encode(), mtime=0), read_tasks),
    "tasks.csv": (b'id,question,answers\n1,"Who, then?","[\'Ann\']"\n2,When?,1900\n', read_tasks),
    "constraints.txt": (b'# Ours\n- always: Be kind\n{"type": "length", "max": 9}\n', read_constraints),
    "tasks.xlsx": ("to_excel", read_tasks),
    "tasks.parquet": ("to_parquet", read_tasks),
}


@pytest.mark.parametrize("name", FILES)
def test_corrupt_file_is_read_or_rejected_with_filename(name, tmp_path):
    data, reader = FILES[name]
    rng = Random(name)
    path = tmp_path / name
    rejected_count = 0
    if isinstance(data, str):
        getattr(pytest.importorskip("pandas").DataFrame([TASK_ROW] * 2), data)(path, index=False)
        data = path.read_bytes()
    for _ in range(150 * ROUNDS):
        case = corrupt_bytes(data, rng)
        path.write_bytes(case)
        with limit_cpu_time(case):
            try:
                assert reader(path)
            except InputError as error:
                assert name in str(error)
                rejected_count += 1
    assert rejected_count
