"""`data synth` against a real llama.cpp server, with a model that is too small to write or solve questions."""

from searchtune.commands.synth import synth
from searchtune.data.synthesis.drafts import Kind
from tests.support.corpora import FILM_PASSAGES, THREE_HOP_PASSAGES, build_test_index
from tests.support.llama_server import (
    pytestmark,  # noqa: F401
    settings,  # noqa: F401
    url,  # noqa: F401
)


def test_weak_writer_attempts_every_question_kind(settings, tmp_path):  # noqa: F811
    # CPU inference is slow, so each kind sends one short request. The second seed matches no passage, and is dropped
    # without a request, so the job finishes even if every response is truncated.
    seeds_file = tmp_path / "seeds.txt"
    seeds_file.write_text("mom test\nzebra\n")
    options = {"count": 3, "single_hop": 0.33, "how_to": 0.33, "patience": 2, "seeds": seeds_file}
    options |= {"reply_tokens": 30, "writer": "llama:smol", "agent": {"max_tokens": 8}}
    summary = synth(build_test_index(tmp_path, THREE_HOP_PASSAGES[:1]), tmp_path / "q.jsonl", **options | settings)
    assert {kind: funnel["entered"] for kind, funnel in summary["funnels"].items()} == dict.fromkeys(
        [Kind.MULTI_HOP, Kind.HOW_TO, Kind.SINGLE_HOP], 2
    )
    assert 0 < summary["spending"][0]["cost"] < 1


def test_weak_solver_rejects_the_rule_writers_questions(settings, tmp_path):  # noqa: F811
    options = {"solvers": ["llama:smol"], "fill": False, "per_seed": 1, "agent": {"max_tokens": 8, "results": 1}}
    summary = synth(build_test_index(tmp_path, FILM_PASSAGES), tmp_path / "q.jsonl", **options | settings)
    assert not summary["files"]
    assert any("a solver" in reason for reason in summary["funnels"]["multi_hop"]["dropped"])
