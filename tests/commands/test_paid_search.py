"""Commands with a paid search provider: spending caps, rate limits and HTTP errors."""

import json

import pytest

import searchtune
from searchtune.commands.loaders.search import open_search
from searchtune.settings.backend import BackendSettings
from tests.support.commands import run_cli, write_rows
from tests.support.fake_endpoint import RawResponse, reply_in_sequence
from tests.support.fake_search import KEY, URL, FakeSearchServer

SERPER_RESPONSE = {"organic": [{"title": "colour", "link": URL, "snippet": "red"}]}


@pytest.fixture(autouse=True)
def serper_api_key(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", KEY)


def test_run_stops_at_spending_cap_and_resumes_with_a_higher_cap(toy, tmp_path, capsys):
    test_file = write_rows(tmp_path / "test.jsonl", [{"question": "Colour 7?", "answers": ["red"]}])
    with FakeSearchServer(reply_in_sequence(SERPER_RESPONSE)) as server:
        recipe = tmp_path / "recipe.toml"
        recipe.write_text(f"""
            model = "{toy.model}"
            stages = ["rl", "eval"]
            data = {{ train = "{toy.tasks}", test = "{test_file}" }}
            search = {{ provider = "serper", url = "{server.url}", cache = "cache", cache_days = 0, spending_cap = 0 }}
            rl = {{ steps = 1, prompts = 1, group_size = 4, temperature = 0.1, holdout = 0, small_budget_share = 0 }}
            eval.temperature = 0
        """)
        assert run_cli("run", recipe, "--out", tmp_path / "run") == 1 and not server.requests
        assert "spending cap of $0" in capsys.readouterr().err
        assert run_cli("run", recipe, "--out", tmp_path / "run", "--set", "search.spending_cap=1") == 0
        assert f"search at Serper so far: {len(server.requests)} requests, $0.00" in capsys.readouterr().out
        assert run_cli("run", recipe, "--out", tmp_path / "run", "--set", "search.spending_cap=2") == 0
        assert run_cli("run", recipe, "--out", tmp_path / "run", "--set", "search.block=a.test") == 2
    rows = map(json.loads, (tmp_path / "run" / "eval" / "rollouts.jsonl").read_text().splitlines())
    assert {row["searches"] for row in rows} == {1}
    summary = json.loads((tmp_path / "run" / "eval" / "summary.json").read_text())
    assert summary["results"][0]["search_cost"] == pytest.approx(0.001)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_rate_limit_backoff_does_not_count_as_a_failure(toy, tmp_path):
    with FakeSearchServer(reply_in_sequence(RawResponse("", 429, {"Retry-After": 1.2}), SERPER_RESPONSE)) as server:
        search = open_search(BackendSettings(provider="serper", url=server.url, cache=str(tmp_path)))
        episode = searchtune.ask("Colour 1?", toy.model, search, agent={"call_seconds": 1})
    assert (episode.calls, episode.failures, len(server.requests)) == (1, 0, 2)


def test_search_error_is_reported_with_provider_and_status(capsys):
    with FakeSearchServer(reply_in_sequence(RawResponse("Bad query", 400))) as server:
        assert run_cli("search", "x", "--search", f"opensearch:{server.url}/a") == 1
    assert "Error: OpenSearch: HTTP 400: Bad query" in capsys.readouterr().err
