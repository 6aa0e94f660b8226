"""`data synth --style documentation` and `data demos --style prose`, on the manual of an invented product.

The model replies are model-written fixtures."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import searchtune
from searchtune import RunError
from searchtune.data.synthesis import checks, review
from searchtune.data.synthesis.drafts import QuestionSeed
from searchtune.data.synthesis.evidence import contains_quote
from searchtune.data.synthesis.linking import find_linked_passages
from searchtune.data.synthesis.mixture import collect_mixture, split_by_entity
from searchtune.data.synthesis.patterns import extract_candidates
from searchtune.rewards.graders.citations import extract_shown_passages
from searchtune.search.index.local_search import Index
from searchtune.settings.demos import GuardrailShares
from searchtune.settings.synthesis import SynthSettings
from searchtune.utils.concurrency import run_coroutine
from searchtune.utils.funnel import Funnel
from tests.support.commands import read_jsonl, write_rows
from tests.support.corpora import FILM_PASSAGES, build_test_index
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, make_completion
from tests.support.recipes import RECIPES

RESTORE = "To restore a deleted snapshot, run the undelete command within 30 days."
PURGE = "Snapshots are purged at night because purging does not run while a backup holds the vault lock."
LOCK = "A backup holds the vault lock for 10 minutes."
TITLED_PASSAGES = {
    "size": ("2.1. Settings > cache_size (integer)", "Sets the memory used for the block cache. The default is 64 MB."),
    "age": ("2.1. Settings > cache_age (integer)", "Limits the lifetime of a cached block. The default is 5 minutes."),
    "restore": ("3.1. Snapshots > Restoring", f"{RESTORE} You cannot rename a sealed snapshot."),
    "purge": ("3.1. Snapshots > Purging", f"{PURGE} See Section 4.2."),
    "lock": ("4.2. Locks", LOCK),
    "copy": ("Quick reference", f"Keep this page at hand. {RESTORE}"),
    "restated": ("Tips", "Within 30 days, running the undelete command restores any snapshot that was deleted."),
}
UNTITLED_TEXT = """ Is there a limit on the number of vaults? \n
Yes, the limit is 75 [vaults](https://example.com/vaults) per account.\n
 Why can't I mount a vault? \n
The mount command reports an error.\n
 Why it's happening \n
The vault is sealed by its owner.\n
 How to fix it \n
Ask the owner to unseal the vault.\n
 Exporting a vault \n
To export a vault as an archive, complete the following steps:\n
1. Open the vault page.
2. Click Export. The download starts."""
AGENT = {"results": 3, "result_template": "[{rank}] {title}: {text}", "system_prompt": "Answer in cited sentences."}
NO_VARIANTS = {"shares": dict.fromkeys(GuardrailShares.model_fields, 0), "multi_turn_share": 0, "small_budget_share": 0}
RESTORE_DRAFT = {
    "question": "I removed a snapshot by mistake. How do I get it back?",
    "queries": ["recover snapshot"],
    "quotes": [RESTORE],
    "answer": "Run the undelete command. It works for 30 days after the deletion.",
}
PURGE_DRAFT = {
    "question": "How long can a backup delay a purge?",
    "queries": [],
    "quotes": [PURGE, LOCK],
    "answer": "Purging waits for the vault lock, which a backup holds for 10 minutes.",
}
APPROVAL = {"reason": "", "clear": True, "correct": True, "unique": True}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    passages = [{"id": name, "title": title, "text": text} for name, (title, text) in TITLED_PASSAGES.items()]
    return build_test_index(tmp_path_factory.mktemp("manual"), [*passages, {"id": "faq", "text": UNTITLED_TEXT}])


def run_synth(index, directory, **options):
    defaults = {"style": "documentation", "test_share": 0, "formats": {"share": 0}, "agent": AGENT, "count": 100}
    summary = searchtune.synth(index, directory / "q.jsonl", **defaults | options)
    rows = read_jsonl(directory / "q.jsonl") if summary["files"] else []
    return {row["question"]: row for row in rows}, read_jsonl(directory / "q.dropped.jsonl")


def run_model_writer(index, directory, kind, draft, verdict=APPROVAL, is_answered=lambda text: False, **options):
    """Run one attempt, and return the rows, the dropped drafts and the requests."""

    def build_reply(body):
        prompt = body["messages"][0]["content"]
        if prompt.startswith(review.COVERAGE_PROMPT):
            return {"reason": "", "answered": is_answered(json.dumps(get_judge_input(body)["passages"]))}
        return verdict if prompt.startswith(review.REVIEW_PROMPT) else draft

    seeds_file = directory / "seeds.txt"
    seeds_file.write_text("purged at night" if kind == "multi_passage" else "restoring rename sealed")
    options = {"writer": "fake:w", "seeds": seeds_file, "count": 1, "per_seed": 1, "fill": False} | options
    with FakeEndpoint(build_reply) as server:
        rows, dropped = run_synth(index, directory, kinds={kind: 1}, **options, **server.get_service_settings())
    return list(rows.values()), dropped, server.requests


def test_built_in_questions_are_demonstrated_in_cited_prose(index, tmp_path):
    rows, _ = run_synth(index, tmp_path)
    expected_answers = {
        "What is the default for cache_size?": "The default for cache_size is 64 MB.",
        "How do I restore a deleted snapshot?": RESTORE,
        "Can I rename a sealed snapshot?": "No. You cannot rename a sealed snapshot.",
        "Why are snapshots purged at night?": PURGE,
        "Why can't I mount a vault?": "The vault is sealed by its owner. Ask the owner to unseal the vault.",
        "How do I export a vault as an archive?": "Open the vault page. Click Export.",
    }
    assert {question: rows[question]["answers"][0] for question in expected_answers} == expected_answers
    assert sorted(rows["What is the difference between cache_age and cache_size?"]["gold_ids"]) == ["age", "size"]

    searchtune.demos(tmp_path / "q.jsonl", index, tmp_path / "d.jsonl", style="prose", agent=AGENT, **NO_VARIANTS)
    conversations = [row["messages"] for row in read_jsonl(tmp_path / "d.jsonl")]
    replies = {messages[1]["content"]: messages[-1]["content"] for messages in conversations}
    assert replies.keys() == rows.keys() and {len(messages) for messages in conversations} == {5}  # one search each
    assert replies["Can I rename a sealed snapshot?"] == "No. You cannot rename a sealed snapshot [1]."
    for messages in conversations:
        shown_passages = extract_shown_passages(messages)
        cited_sentences = re.findall(r"(.+?) \[(\d)\]\.", messages[-1]["content"])
        assert cited_sentences and "Answer:" not in messages[-1]["content"]
        for sentence, rank in cited_sentences:
            assert contains_quote(shown_passages[int(rank) - 1], " ".join(sentence.split()[-2:]))


def test_built_in_writer_compares_entity_dates(tmp_path):
    passages = [
        {"id": name, "title": name, "text": f"{name} is a shipping company. It was founded in {year}."}
        for name, year in (("Norda", 1921), ("Selk", 1899))
    ]
    rows, _ = run_synth(
        build_test_index(tmp_path, passages + FILM_PASSAGES), tmp_path, kinds={"comparison": 1, "yes_no": 1}
    )
    answers = {question: row["answers"][0] for question, row in rows.items()}
    possible_answers = {"Was Norda founded before Selk?": "no", "Was Selk founded before Norda?": "yes"}
    possible_answers |= {
        f"Which company was founded first, {pair}?": "Selk" for pair in ("Norda or Selk", "Selk or Norda")
    }
    assert answers.items() <= possible_answers.items()
    assert {row["kind"] for row in rows.values()} == {"comparison", "yes_no"}


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*UNTITLED_TEXT.split("\n"), RESTORE, PURGE, "```", "a_b", "Sets x.", "(", "1. "])))
def test_candidates_quote_their_passage(lines):
    text = "\n".join(lines)
    assert all(contains_quote(text, quote) for item in extract_candidates("", text) for quote in item.quotes)


def test_passages_are_linked_by_reference_and_heading(index):
    search = Index(Path(index))
    linked = run_coroutine(find_linked_passages(QuestionSeed("", search.get("purge"), 0), search, 3))
    assert [passage.id for passage in linked] == ["purge", "lock", "restore"]


def test_kept_single_passage_question_costs_two_requests(index, tmp_path):
    [row], dropped, requests = run_model_writer(index, tmp_path, "how_to", RESTORE_DRAFT)
    assert (row["answers"], row["gold_ids"], dropped) == ([RESTORE_DRAFT["answer"]], ["restore"], [])
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("kind", "overrides", "verdict", "rule"),
    [
        ("how_to", {"quotes": ["Ask support to restore it."]}, APPROVAL, checks.MISSING_QUOTE),
        ("how_to", {"answer": "Run the undelete command within 90 days."}, APPROVAL, checks.UNSUPPORTED_ANSWER),
        ("how_to", {"answer": "Run the restore_all command within 30 days."}, APPROVAL, checks.UNSUPPORTED_ANSWER),
        ("how_to", {"question": "What does the passage recommend?"}, APPROVAL, checks.CONTEXT_DEPENDENT),
        ("yes_no", {}, APPROVAL, "the answer does not open with yes or no"),
        ("how_to", {}, APPROVAL | {"correct": False}, review.WRONG_ANSWER),
        ("how_to", {}, APPROVAL | {"clear": False}, review.UNCLEAR_QUESTION),
        ("how_to", {}, APPROVAL | {"unique": False}, checks.AMBIGUOUS_ANSWER),
    ],
)
def test_unsound_draft_is_logged_with_its_rule(index, tmp_path, kind, overrides, verdict, rule):
    draft = RESTORE_DRAFT | overrides
    rows, [entry], _ = run_model_writer(index, tmp_path, kind, draft, verdict)
    assert not rows and (entry["rule"], entry["question"], entry["answer"]) == (
        rule,
        draft["question"],
        draft["answer"],
    )


@pytest.mark.parametrize(
    ("quotes", "required_texts", "is_kept"),
    [([PURGE, LOCK], [PURGE, LOCK], True), ([PURGE, LOCK], [LOCK], False), ([LOCK], [PURGE, LOCK], False)],
)
def test_multi_passage_question_must_need_each_passage(index, tmp_path, quotes, required_texts, is_kept):
    def is_answered(text):
        return all(required_text in text for required_text in required_texts)

    draft = PURGE_DRAFT | {"quotes": quotes}
    rows, dropped, _ = run_model_writer(index, tmp_path, "multi_passage", draft, is_answered=is_answered)
    assert [row["gold_ids"] for row in rows] == [["purge", "lock"]] * is_kept
    assert [entry["rule"] for entry in dropped] == [checks.UNNEEDED_PASSAGE] * (not is_kept)


@pytest.mark.parametrize(("query", "is_kept"), [("price", True), ("undelete", False)])
def test_uncovered_question_is_verified_by_search(index, tmp_path, query, is_kept):
    draft = {"question": "Does caching cost extra?", "queries": [query]}
    rows, dropped, _ = run_model_writer(index, tmp_path, "uncovered", draft, is_answered=lambda text: RESTORE in text)
    assert [(row["answerable"], "hidden_ids" in row) for row in rows] == [(False, False)] * is_kept
    assert [entry["rule"] for entry in dropped] == [review.COVERED_QUESTION] * (not is_kept)


@pytest.mark.parametrize("is_still_answered", [False, True])
def test_unanswerable_question_hides_copies_and_restatements(index, tmp_path, is_still_answered):
    draft = RESTORE_DRAFT | {"question": "How do I restore a deleted snapshot?"}
    [row], _, _ = run_model_writer(
        index, tmp_path, "how_to", draft, is_answered=lambda text: is_still_answered, unanswerable=1
    )
    assert sorted(row.get("hidden_ids", [])) == ([] if is_still_answered else ["copy", "restated", "restore"])


def test_built_in_writer_fills_in_for_a_weak_model(index, tmp_path):
    with FakeEndpoint(lambda body: RESTORE_DRAFT | {"quotes": ["the the the"]}) as server:
        options = {"writer": "fake:w", "kinds": {"fact": 1}, "count": 4, "patience": 2}
        rows, dropped = run_synth(index, tmp_path, **options, **server.get_service_settings())
    assert [row["origin"]["writer"] for row in rows.values()] == ["built-in"] * 4
    assert [entry["rule"] for entry in dropped[:2]] == [checks.MISSING_QUOTE] * 2 and len(server.requests) == 2


def test_ledger_without_call_tokens_resumes(index, tmp_path):
    rows, _ = run_synth(index, tmp_path, count=2, agent=AGENT | {"result_tokens": 128})
    assert run_synth(index, tmp_path, count=2)[0] == rows


RESTORE_TASK = {"question": "How do I restore a deleted snapshot?", "answers": [RESTORE], "gold_ids": ["restore"]}


def run_demos(index, directory, task, **options):
    tasks_file = write_rows(directory / "tasks.jsonl", [task])
    searchtune.demos(tasks_file, index, directory / "d.jsonl", style="prose", agent=AGENT, **NO_VARIANTS | options)
    [row] = read_jsonl(directory / "d.jsonl")
    return row


def test_scripted_refusal_cites_the_closest_passage(index, tmp_path):
    row = run_demos(index, tmp_path, RESTORE_TASK, shares=NO_VARIANTS["shares"] | {"abstain": 1})
    assert "undelete" not in json.dumps(row["messages"])
    task = {"question": "Can I share the vault lock?", "answerable": False}
    (tmp_path / "uncovered").mkdir()
    reply = run_demos(index, tmp_path / "uncovered", task)["messages"][-1]["content"]
    refusal = "The documentation does not say whether you can share the vault lock."
    assert reply == f"{refusal} The closest passage says: {LOCK[:-1]} [1]."


def build_teacher(reply):
    def build_reply(body):
        if body["messages"][-1]["role"] == "tool":
            return reply
        return make_completion(
            None, tool_calls=[{"function": {"name": "search_web", "arguments": '{"query": "tips"}'}}]
        )

    return FakeEndpoint(build_reply)


def build_teacher_settings(server):
    return {"model": "fake:t", "grading": server.get_service_settings() | {"grader": "prose", "support": "lexical"}}


def test_model_teacher_may_paraphrase_another_passage(index, tmp_path):
    with build_teacher("Running the undelete command within 30 days restores a deleted snapshot [1].") as server:
        row = run_demos(index, tmp_path, RESTORE_TASK, **build_teacher_settings(server))
    assert row["messages"][-2]["result_ids"] == ["restated"] and row["origin"]["teacher"] == "fake:t"


def test_unsupported_demonstration_is_logged_and_can_be_replaced(index, tmp_path):
    invented_sentence = "Company policy requires written approval from your manager [1]."
    with build_teacher(f"{RESTORE[:-1]} [1]. {invented_sentence}") as server:
        with pytest.raises(RunError, match="nothing was kept"):
            run_demos(index, tmp_path, RESTORE_TASK, **build_teacher_settings(server))
        row = run_demos(index, tmp_path, RESTORE_TASK, fill=True, **build_teacher_settings(server))
    [entry] = read_jsonl(tmp_path / "d.dropped.jsonl")
    assert (entry["detail"], row["origin"]["teacher"]) == (invented_sentence, "script")


def test_dry_run_is_near_the_request_count(index, tiny, tmp_path):
    def build_reply(body):
        """Every fifth draft has an invented quote."""
        if body["messages"][0]["content"].startswith(review.REVIEW_PROMPT):
            return APPROVAL
        passage = get_judge_input(body)["passages"][0]
        quote = passage["text"] if (draft_index := next(draft_indices)) % 5 else "invented"
        question = " ".join(f"word{draft_index}{letter}" for letter in "abc")
        return {"question": question, "queries": [], "quotes": [quote], "answer": passage["text"][:200]}

    draft_indices = iter(range(100))
    options = {"writer": "fake:w", "count": 6, "kinds": {"fact": 1}}
    with FakeEndpoint(build_reply) as server:
        run_synth(index, tmp_path, **options, **server.get_service_settings())
        overrides = {"model": tiny, "data.passages": [], "data.search": index, "grading": server.get_service_settings()}
        usage = searchtune.dry_run(RECIPES / "docs-assistant.toml", overrides | {"synth": options})["usage"]
    request_count = sum("messages" in request for request in server.requests)
    assert sum(row["calls"] for row in usage if row["stage"] == "synth") == pytest.approx(request_count, rel=0.25)


def test_both_splits_get_their_share_of_unanswerable_questions():
    entries = [{"row": {"chain": [], "kind": "fact"}, "entities": [], "evidence": ["p"]} for _ in range(1000)]
    funnel = Funnel()
    funnel.record_accepted(len(entries))
    collector = SimpleNamespace(collect_questions=lambda kind, count: (entries, funnel), check_evidence_hidden=list)
    synth_settings = SynthSettings(count=1000, kinds={"fact": 1}, unanswerable=0.2)
    mixed_entries, _ = collect_mixture(collector, synth_settings, seed=0)
    for rows in split_by_entity(mixed_entries, test_share=0.2):
        assert sum(row["kind"] == "unanswerable" for row in rows) / len(rows) == pytest.approx(0.2, abs=0.08)
