"""`data demos` and `data rubrics` against a real llama.cpp server, whose model is too small for valid outputs."""

import pytest

import searchtune
from searchtune import RunError
from searchtune.commands.rubrics import rubrics
from searchtune.utils.spending import SpendingLedger
from tests.support.commands import write_rows
from tests.support.fake_endpoint import FakeEndpoint
from tests.support.llama_server import (
    pytestmark,  # noqa: F401
    settings,  # noqa: F401
    url,  # noqa: F401
)
from tests.support.rubric_models import CORRECTION_PROMPT, FakeRubricModels

PROMPTS = [{"id": "short", "prompt": "Say hello."}, {"id": "over the context", "prompt": "word " * 2000}]


def test_invalid_replies_are_reported_in_funnel(settings, tmp_path):  # noqa: F811
    grading = settings | {"reply_tokens": 24, "ledger": str(tmp_path)}
    command_settings = {"model": "llama:smol", "grading": grading, "agent": {"max_tokens": 8}}
    searchtune.index(write_rows(tmp_path / "passages.jsonl", [{"text": "Ada was born in Oslo."}]), tmp_path / "index")
    tasks = write_rows(tmp_path / "tasks.jsonl", [row | {"answers": ["Oslo"]} for row in PROMPTS])
    with pytest.raises(RunError, match=r"2  entered\n-1  (no final reply|wrong answer)\n-1  the model failed"):
        searchtune.demos(tasks, tmp_path / "index", tmp_path / "demos.jsonl", samples=1, **command_settings)
    with pytest.raises(RunError, match=r"2  entered\n-\d  the writer failed"):
        rubrics(write_rows(tmp_path / "prompts.jsonl", PROMPTS), tmp_path / "chat.jsonl", **command_settings)
    assert SpendingLedger(tmp_path).get_totals()[0]["output_tokens"] > 8


def test_difficulty_filter_samples_from_policy_server(settings, tmp_path):  # noqa: F811
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": CORRECTION_PROMPT}])
    with FakeEndpoint(FakeRubricModels()) as writer, pytest.raises(RunError, match="-1  no reply passes"):
        grading = {"endpoints": settings["endpoints"] | writer.get_service_settings()["endpoints"]}
        rubrics(
            file, tmp_path / "out.jsonl", model="fake:m", policy="llama:smol", grading=grading, agent={"max_tokens": 4}
        )
