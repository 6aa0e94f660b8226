"""The `open_page` tool, function tools, and the examples in docs/search.md and docs/serving.md."""

import asyncio
import json
import re
from dataclasses import replace
from random import Random

import openai
import pytest

import searchtune
from searchtune import InputError, SearchResult
from searchtune.agent.loop import Agent
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.commands.loaders.search import open_search
from searchtune.data.demonstrations.rollouts import OutageInjectingSearch
from searchtune.inference.policy import TokenPolicy
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from tests.support.agents import TASK, FakeSearch, ScriptedSampler
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, make_completion
from tests.support.models import TOOLS, format_search_call
from tests.support.paths import ROOT

WORDS = [f"w{number}" for number in range(40)]
FUNCTIONS_SOURCE = '''
import enum, threading
from datetime import date
barrier = threading.Barrier(2, timeout=5)
class Size(enum.IntEnum):
    SMALL = 1
def wait_for_peer(json: int | None = None, size: Size = Size.SMALL) -> dict:
    """Wait for another call."""
    barrier.wait()
    return {"got": json, "on": date(2020, 1, 2)}
async def repeat(text: str, times: int):
    """Repeat."""
    return text * (10 // (times > 0) * times)
def untyped(x):
    """No."""
def undocumented(x: int): ...
def opaque(x: threading.Thread):
    """No."""
def search_web(x: int):
    """No."""
'''


def read_documented_example(page, function_name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if f"def {function_name}(" in block)


def format_tool_call(name, **arguments):
    return "<tool_call>\n" + json.dumps({"name": name, "arguments": arguments}) + "\n</tool_call>"


def collect_tool_outputs(chat, turns, search=None, task=TASK, **agent):
    settings = AgentSettings(budget=20, **agent)
    policy = TokenPolicy(chat, ScriptedSampler(chat, [*turns, "Done"]), 0, settings.max_tokens)
    episode = asyncio.run(
        Agent(policy, Toolbox(settings).build_tools(search or FakeSearch()), settings).run(task, Random(0))
    )
    return [message["content"] for message in episode.messages if message["role"] == "tool"], episode


class PagedFakeSearch(FakeSearch):
    async def page(self, result):
        self.queries.append(f"page {result.id}")
        return f"{result.text}\nThe secret\nis here. The end."


class IndexedFakeSearch(PagedFakeSearch):
    def get(self, passage_id):
        return SearchResult(passage_id, "", "The secret is here.")


def test_search_is_the_only_default_tool():
    assert Toolbox(AgentSettings()).schemas == TOOLS


def test_open_page_continues_after_excerpt_and_parts_cover_full_text(chat):
    turns = [
        format_search_call("w20"),
        *(format_tool_call("open_page", result="france", part=part) for part in (None, 1, 2, 3, 4, 5, 6)),
    ]
    options = {"open_page": True, "result_tokens": 12, "page_tokens": 24}
    [search_output, next_part, *parts, out_of_range_output], episode = collect_tool_outputs(
        chat, turns, FakeSearch(" ".join(WORDS)), **options
    )
    assert "w20" in search_output
    assert search_output.split()[-2] in next_part.split()
    assert " ".join(part.partition(" of 5): ")[2] for part in parts).split() == WORDS
    assert (out_of_range_output, episode.invalid_calls, episode.calls) == ("Error: part must be from 1 to 5.", 1, 8)


@pytest.mark.parametrize("name", ["https://example.invalid/", "../secret", "p", 2, 0, "", None, ["1"]])
def test_open_page_accepts_only_retrieved_results(chat, name):
    search = PagedFakeSearch()
    turns = [
        format_tool_call("open_page", result=1),
        format_search_call("x"),
        format_tool_call("open_page", result=name),
    ]
    tool_outputs, _ = collect_tool_outputs(
        chat, [*turns, turns[0]], search, open_page=True, result_template="[{rank}] {text}"
    )
    assert [output.startswith("Error: result must be the number") for output in tool_outputs] == [
        True,
        False,
        True,
        False,
    ]
    assert search.queries == ["x", "page p"]


@pytest.mark.parametrize(
    ("search", "hidden_ids", "expected_suffix"),
    [
        (PagedFakeSearch, [], " The secret is here. The end."),
        (IndexedFakeSearch, ["s"], " The end."),
        (PagedFakeSearch, ["s"], ""),
    ],
)
def test_open_page_removes_hidden_passages(chat, search, hidden_ids, expected_suffix):
    task = replace(TASK, extra={"hidden_ids": hidden_ids})
    turns = [format_search_call("x"), format_tool_call("open_page", result="France")]
    tool_outputs, _ = collect_tool_outputs(chat, turns, search(), task, open_page=True)
    assert tool_outputs[1] == f"France (part 1 of 1): Paris is the capital.{expected_suffix}"


def test_open_page_reads_local_index_directly_and_through_demonstration_wrapper(chat, tmp_path):
    texts = {"a": "Otters swim.", "b": "They eat fish.", "c": "They sleep."}
    rows = [{"id": name, "title": "Otter", "text": text} for name, text in texts.items()]
    searchtune.index(write_rows(tmp_path / "passages.jsonl", rows), tmp_path / "index")
    index = open_search(tmp_path / "index")
    turns = [format_search_call("swim"), format_tool_call("open_page", result="Otter")]
    for search in (index, OutageInjectingSearch(index)):
        tool_outputs, _ = collect_tool_outputs(
            chat, turns, search, replace(TASK, extra={"hidden_ids": ["b"]}), open_page=True
        )
        assert tool_outputs[1] == "Otter (part 1 of 1): Otters swim. They sleep."


def test_documented_function_tool_has_schema_and_validates_arguments(chat, tmp_path):
    (tmp_path / "tools.py").write_text(read_documented_example("search.md", "convert"))
    tools = [f"{tmp_path}/tools.py:convert"]
    unit = {"type": "string", "enum": ["mile", "foot"], "default": "mile"}
    assert Toolbox(AgentSettings(tools=tools)).schemas[1]["function"] == {
        "name": "convert",
        "description": "Convert a length to metres.",
        "parameters": {
            "type": "object",
            "properties": {"length": {"type": "number"}, "unit": unit},
            "required": ["length"],
        },
    }
    argument_sets = [{"length": 10, "unit": "foot"}, {"length": -1}, {}, {"length": 1, "other": 2}]
    tool_outputs, episode = collect_tool_outputs(
        chat, [format_tool_call("convert", **arguments) for arguments in argument_sets], tools=tools
    )
    assert tool_outputs[:3] == ["3.048 m", "Error: length must not be negative.", "Error: length: Field required."]
    assert (episode.invalid_calls, episode.failures) == (3, 0)


def test_function_tools_run_concurrently_and_output_is_truncated(chat, tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS_SOURCE)
    tools = [f"{tmp_path}/f.py:{name}" for name in ("wait_for_peer", "repeat")]
    turns = [
        format_tool_call("wait_for_peer", json="7") + format_tool_call("wait_for_peer"),
        *(format_tool_call("repeat", text="ab ", times=count) for count in (999, 0)),
    ]
    tool_outputs, episode = collect_tool_outputs(chat, turns, tools=tools, page_tokens=30)
    assert tool_outputs[:2] == ['{"got":7,"on":"2020-01-02"}', '{"got":null,"on":"2020-01-02"}']
    assert tool_outputs[2:] == ["ab " * 30 + "…", "Error: repeat failed."]
    assert (episode.invalid_calls, episode.failures) == (1, 0)
    properties = Toolbox(AgentSettings(tools=tools)).schemas[1]["function"]["parameters"]["properties"]
    assert [schema["type"] for schema in properties.values()] == ["integer", "integer"]


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("untyped", "`x` must"),
        ("undocumented", "docstring"),
        ("opaque", "JSON"),
        ("search_web", "two"),
        ("barrier", "function"),
    ],
)
def test_invalid_function_tool_is_rejected(tmp_path, name, expected_message):
    (tmp_path / "f.py").write_text(FUNCTIONS_SOURCE)
    with pytest.raises(InputError, match=expected_message):
        Toolbox(AgentSettings(tools=f"{tmp_path}/f.py:{name}"))


def test_recipe_tools_are_exported_and_saved_tool_paths_are_never_imported(toy, tmp_path, capsys):
    import_marker = tmp_path / "imported"
    code = read_documented_example("search.md", "convert")
    (tmp_path / "tools.py").write_text(f"{code}\nopen({str(import_marker)!r}, 'w').close()")
    (tmp_path / "recipe.toml").write_text(
        f"model = '{toy.model}'\nagent = {{open_page = true, tools = ['tools.py:convert'], max_tokens = 4}}\n"
        "sft.steps = 1\nrl = {steps = 1, prompts = 1, group_size = 2, holdout = 0}\n"
        "eval = {limit = 1, keep_trained = true}\n"
        f"data = {{search = '{toy.index}', conversations = '{toy.data}', train = '{toy.tasks}', test = '{toy.tasks}'}}"
    )
    searchtune.run(tmp_path / "recipe.toml", tmp_path / "out")
    model = tmp_path / "out"
    tools_option = ["--agent.tools", f"{tmp_path}/tools.py:convert"]
    assert run_cli("export", "--model", model, "--out", tmp_path / "export", *tools_option) == 0
    exported = json.loads((tmp_path / "export" / "agent.json").read_text())["tools"]
    assert [schema["function"]["name"] for schema in exported] == ["search_web", "open_page", "convert"]
    episode_with_tools, episode_without_tools = (
        searchtune.ask("?", model, toy.index, agent={"tools": tools}) for tools in (tools_option[1], [])
    )
    assert episode_with_tools.usage[0].input_tokens > episode_without_tools.usage[0].input_tokens

    import_marker.unlink()
    conversations = [
        read_jsonl(toy.data)[0] | {"agent": ModelDirectory.find(model).load_agent_settings().dump_explicit()}
    ]
    search_options = ["--model", model, "--search", toy.index]
    for command in (
        ["ask", "?", *search_options],
        ["serve", *search_options, "--port", 0],
        ["export", "--model", model, "--out", tmp_path / "x"],
        [
            "sft",
            "--model",
            toy.base,
            "--data",
            write_rows(tmp_path / "d.jsonl", conversations),
            "--out",
            tmp_path / "x",
        ],
        *([name, *search_options, "--tasks", toy.tasks, "--out", tmp_path / "x"] for name in ("rl", "eval")),
    ):
        assert run_cli(*command) == 2
        assert " ".join(tools_option) in capsys.readouterr().err
    assert not import_marker.exists()


def test_search_first_puts_results_in_prompt_and_omits_tools(chat):
    search = FakeSearch()
    _, episode = collect_tool_outputs(chat, [], search, search_first=True)
    assert (search.queries, episode.calls, episode.response) == ([TASK.question], 1, "Done")
    prompt = chat.tokenizer.decode(episode.tokens.ids)
    assert "France: Paris is the capital.\n\nQuestion: Capital of France?" in prompt
    assert "search_web" not in prompt


def test_documented_client_sends_the_same_requests_as_agent_loop(toy, tmp_path):
    def build_response(body):
        function = {"name": "search_web", "arguments": '{"query": "a"}'}
        calls = [{"id": str(number), "type": "function", "function": function} for number in range(2)]
        return make_completion(None, tool_calls=calls) if len(body["messages"]) < 8 else "Answer: Paris"

    agent = {"budget": 3, "result_template": "[{rank}] {title} ({url}): {text}", "system_prompt": "Go."}
    namespace = {}
    exec(read_documented_example("serving.md", "answer"), namespace)
    export_directory = searchtune.export(toy.model, tmp_path / "export", agent=agent)
    search = FakeSearch("Paris\nit is.")
    with FakeEndpoint(build_response) as server, openai.OpenAI(base_url=server.url, api_key="x") as client:
        searchtune.ask("Capital?", "fake:m", search, agent=agent, grading=server.get_service_settings())
        results = [vars(result) for result in asyncio.run(search.search("a", 1))]
        assert namespace["answer"](client, "m", export_directory, lambda query: results, "Capital?") == "Answer: Paris"
    requests = [
        (body["tools"], [(message["role"], message["content"] or "") for message in body["messages"]])
        for body in server.requests
    ]
    assert requests[:3] == requests[3:]
