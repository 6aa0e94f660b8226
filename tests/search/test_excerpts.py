"""The token budget of a search, pointers to repeated passages, and recall on sentence-long answers."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

import searchtune
from searchtune import SearchResult
from searchtune.models.directory import ModelDirectory
from searchtune.search.excerpt import allocate_tokens, estimate_token_count, extract_excerpt, select_excerpts
from searchtune.settings.agent import AgentSettings
from tests.support.agents import FakeSearch, run_scripted_episode
from tests.support.commands import run_cli, write_rows
from tests.support.models import format_search_call
from tests.support.training import run_toy_sft

FILLER = "Nothing much happened that year. " * 40
SETTING = (
    f"log_rotation (boolean) controls the log files. {FILLER}Enabling it helps with audits. Restart afterwards. "
    + FILLER
)
texts = st.lists(
    st.sampled_from(["tram", "city.", "\n", "東京。", "1,882", "x" * 30, "a, b", "-"]) | st.text(max_size=4),
    max_size=120,
).map(" ".join)


def select_texts(passages, query, **values):
    results = [SearchResult(str(number), "", text) for number, text in enumerate(passages)]
    return [result.text for result in select_excerpts(results, query, AgentSettings(**values))]


def collect_tool_outputs(chat, queries, text, **values):
    episode, _ = run_scripted_episode(chat, [*map(format_search_call, queries), "Done"], FakeSearch(text), **values)
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@settings(derandomize=True)
@given(st.lists(texts, max_size=6), texts, st.integers(24, 300))
def test_excerpts_are_verbatim_within_the_budget_and_whole_if_they_fit(passages, query, budget):
    excerpts = select_texts(passages, query, call_tokens=budget)
    assert sum(map(estimate_token_count, excerpts)) <= budget
    for passage, excerpt in zip(passages, excerpts, strict=True):
        assert all(segment.strip() in passage for segment in excerpt.split("…"))
    if sum(map(estimate_token_count, passages)) <= budget:
        assert excerpts == passages


def test_better_results_get_more_tokens_and_short_ones_return_their_share():
    allocations = allocate_tokens([2000] * 10, 1280)
    assert allocations[0] > 600 > allocations[1] > allocations[2] > allocations[-1] >= 32
    assert allocate_tokens([10, 2000, 20], 300) == [10, 270, 20]


def test_excerpt_keeps_the_subject_and_whole_sentences():
    [excerpt] = select_texts([SETTING], "what helps with audits?", call_tokens=60)
    assert excerpt.startswith("log_rotation (boolean) controls the log files. … ")
    assert "Enabling it helps with audits. Restart afterwards." in excerpt
    assert excerpt.endswith(". …")


def test_model_saved_without_call_tokens_keeps_its_windows():
    saved_values = AgentSettings().dump_all()
    assert AgentSettings().apply_defaults(AgentSettings.parse(saved_values)).call_tokens == 1280
    assert AgentSettings(result_tokens=40).apply_defaults(AgentSettings.parse(saved_values)).call_tokens is None
    del saved_values["call_tokens"]
    saved_settings = AgentSettings.parse(saved_values)
    assert AgentSettings(call_tokens=300).apply_defaults(saved_settings).call_tokens == 300
    agent_settings = AgentSettings().apply_defaults(saved_settings)
    assert agent_settings.dump_all() == saved_values
    result = SearchResult("id", "", SETTING)
    assert select_excerpts([result], "audits", agent_settings) == [extract_excerpt(result, "audits", 128)]


def test_repeated_passage_is_a_pointer_unless_it_shows_new_text(chat):
    queries = ["audits", "audits", "otters"]
    text = f"{SETTING}Otters hold hands. {FILLER}"
    first, second, third = collect_tool_outputs(chat, queries, text, call_tokens=60, result_template="[{rank}] {text}")
    assert "audits" in first
    assert second == "[2] (same as [1])"
    assert "Otters hold hands." in third
    assert collect_tool_outputs(chat, queries, text)[1:] == ["France: (shown above)"] * 2
    first, second, _ = collect_tool_outputs(chat, queries, text, result_tokens=60)
    assert first == second


def test_repeated_passage_leaves_its_tokens_to_the_other_results():
    results = [SearchResult(name, "", FILLER) for name in "ab"]
    agent_settings = AgentSettings(call_tokens=300)
    assert select_excerpts(results, "year", agent_settings)[1] != results[1]
    assert select_excerpts(results, "year", agent_settings, shown_indices=[0]) == results


def test_sentence_long_answers_are_scored_by_key_terms(tmp_path, capsys):
    passages = [{"id": "a", "text": "To get a refund, send the receipt to billing."}, {"id": "b", "text": "Otters."}]
    searchtune.index(write_rows(tmp_path / "passages.jsonl", passages), tmp_path / "index")
    tasks = [
        {"question": "How do I get a refund?", "answer": "You should send billing the receipt by courier."},
        {"question": "What do otters eat?", "answer": "They mostly live on urchins and crabs."},
    ]
    arguments = ["search", "--evaluate", write_rows(tmp_path / "tasks.jsonl", tasks), "--search", tmp_path / "index"]
    assert run_cli(*arguments) == 0
    assert "2 answers are sentences, which literal matching cannot judge" in capsys.readouterr().out
    assert run_cli(*arguments, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert list(summary["measures"]) == ["key_terms", "key_terms_shown"]
    assert summary["measures"]["key_terms"]["at"]["10"] == (3 / 4 + 0) / 2
    assert [miss["question"] for miss in summary["misses"]] == ["What do otters eat?"]


def test_job_started_without_call_tokens_resumes_with_windows(toy, tmp_path):
    run_toy_sft(toy, tmp_path, steps=1, agent={"result_tokens": 128})
    run_toy_sft(toy, tmp_path, steps=2)
    assert ModelDirectory.find(tmp_path).load_agent_settings().call_tokens is None
