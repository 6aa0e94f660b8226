"""`data synth` on real indexes, with the rule-based writer, and with a scripted LLM writer and solvers on loopback."""

import json
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError, RunError, SearchResult
from searchtune.commands.synth import formats, read_queries, synth
from searchtune.data.synthesis import checks, model_writer, review
from searchtune.data.synthesis.collection import REQUEST_FAILED, QuestionDeduplicator
from searchtune.data.synthesis.drafts import ChainLink
from searchtune.data.synthesis.fact_extraction import parse_passage_facts
from searchtune.data.synthesis.generator import QuestionGenerator
from searchtune.data.tasks import read_tasks
from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.rewards.graders.rubrics import parse_rubric
from searchtune.utils.funnel import DroppedError
from searchtune.utils.text import contains_phrase
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.corpora import (
    ACCELERATOR,
    AUTHOR,
    BOOK,
    FACTS,
    FILM_PASSAGES,
    THREE_HOP_PASSAGES,
    build_test_index,
    make_passage,
)
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, make_completion, make_error

NO_FORMATS = {"formats": {"share": 0}}
QUESTION = (
    "Which book's author had his first start-up in the summer 2007 batch of the accelerator launched in March 2005?"
)


@pytest.fixture(scope="module")
def three_hop_index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("article")
    (directory / "seeds.txt").write_text("mom test\n")
    return build_test_index(directory, THREE_HOP_PASSAGES)


def build_evidence(body, quote):
    number = next(passage["number"] for passage in get_judge_input(body)["passages"] if quote in passage["text"])
    return {"passage": number, "quote": quote, "statement": quote}


def build_script(question=QUESTION, solutions=(BOOK,), **overrides):
    """Script a writer that follows `FACTS`, with `overrides` in the author's link, and solvers that search once."""
    solver_requests = []

    def respond(body):
        prompt = body["messages"][0]["content"]
        if "tools" in body and body["messages"][-1]["role"] == "user":
            call = {"name": "search_web", "arguments": json.dumps({"query": AUTHOR})}
            return make_completion(None, "tool_calls", tool_calls=[{"id": "1", "type": "function", "function": call}])
        if "tools" in body:
            solver_requests.append(body)
            return f"Answer: {solutions[min(len(solver_requests), len(solutions)) - 1]}"
        if prompt.startswith(model_writer.SEED_PROMPT):
            return {"entity": BOOK, "aliases": ["He teaches"]}
        if prompt.startswith(model_writer.QUESTION_PROMPT):
            return {"question": question}
        if prompt.startswith(model_writer.SINGLE_HOP_PROMPT):
            return build_evidence(body, FACTS[BOOK]) | {
                "subject": BOOK,
                "question": "who wrote mom test",
                "answer": AUTHOR,
            }
        if prompt.startswith(review.REVIEW_PROMPT):
            return {"reason": "", "clear": True, "correct": True, "unique": True}
        if "asks how to" in prompt:
            draft = {"question": "how do i talk with customers", "queries": [], "answer": f"Read {BOOK}."}
            return draft | {"quotes": [THREE_HOP_PASSAGES[0]["text"]]} | overrides
        entity = get_judge_input(body)["entity"]
        next_link = {"next_entity": AUTHOR if entity == BOOK else ACCELERATOR, "aliases": []}
        return build_evidence(body, FACTS[entity]) | next_link | (overrides if entity == AUTHOR else {})

    return respond


def run_model_writer(three_hop_index, output_file, server, **settings):
    options = {
        "writer": "fake:writer",
        "seeds": three_hop_index.parent / "seeds.txt",
        "count": 1,
        "fill": False,
        "per_seed": 1,
    }
    options |= {"min_links": 3, "max_links": 3, "agent": {"results": 2}} | NO_FORMATS
    return synth(three_hop_index, output_file, **options | server.get_service_settings() | settings)


def test_model_writer_builds_a_three_hop_chain(three_hop_index, tmp_path):
    with FakeEndpoint(build_script()) as server:
        summary = run_model_writer(three_hop_index, tmp_path / "q.jsonl", server)
    [task] = read_tasks(tmp_path / "q.jsonl")
    assert (task.question, task.answers, task.extra["hops"]) == (QUESTION, [BOOK], 3)
    chain = [(link["entity"], link["statement"], link["source"]) for link in task.extra["chain"]]
    assert chain == list(zip(FACTS, FACTS.values(), [AUTHOR, "Alumni", ACCELERATOR], strict=True))
    assert task.extra["origin"]["seed"] == "mom test" and task.extra["origin"]["solvers"] == ["fake:writer"] * 3
    solver_requests = [body for body in server.requests if "tools" in body and len(body["messages"]) == 2]
    assert len({body["seed"] for body in solver_requests}) == 3 and BOOK not in json.dumps(solver_requests)
    assert summary["spending"][0]["requests"] == len(server.requests) == 5 + 3 * 2


@pytest.mark.parametrize(
    ("respond", "reason"),
    [
        (build_script(next_entity="the mom test"), checks.REPEATED_ENTITY),
        (build_script(aliases=[AUTHOR]), checks.REPEATED_ENTITY),
        (build_script(f"Which book did {AUTHOR.lower()} write?"), checks.LEAKED_ENTITY),
        (build_script("Which book did Fitzpatrick write?"), checks.LEAKED_ENTITY),
        (build_script("Which book's author was in YC in 2007?"), checks.LEAKED_ENTITY),
        (build_script("Which book's author was in the orange one?", aliases=["Orange One"]), checks.LEAKED_ENTITY),
        (build_script(statement=FACTS[AUTHOR].replace("2007", "2009")), checks.UNSUPPORTED_STATEMENT),
        (build_script(quote=FACTS[AUTHOR].replace("took", "funded")), checks.UNSUPPORTED_STATEMENT),
        (build_script(passage=99), checks.UNSUPPORTED_STATEMENT),
        (build_script(solutions=(BOOK, BOOK, "The Workshop Survival Guide")), "a solver reached another answer"),
        (build_script(solutions=("I don't know",)), "a solver found no answer"),
        (build_script("Which guide to talking with customers?"), "one search gives the answer away"),
    ],
)
def test_invalid_chain_is_rejected(three_hop_index, tmp_path, respond, reason):
    with FakeEndpoint(respond) as server:
        summary = run_model_writer(three_hop_index, tmp_path / "q.jsonl", server)
    assert summary["funnels"]["multi_hop"] == {"entered": 1, "dropped": {reason: 1}, "kept": 0}
    assert not (tmp_path / "q.jsonl").exists()


@pytest.mark.parametrize(
    "statement",
    [
        "Acme never bought Zeta in 1999.",
        "Acme bought Omega in 1999.",
        "Acme secretly sued and then ruined Zeta.",
        "the",
    ],
)
def test_statement_must_be_supported_by_its_quote(statement):
    source = SearchResult("1", "", "Acme bought Zeta in 1999. It grew.")
    checks.check_support(ChainLink("Acme", "In 1999 Zeta was bought by Acme.", source, "acme bought  Zeta in 1999"))
    with pytest.raises(DroppedError):
        checks.check_support(ChainLink("Acme", statement, source, "Acme bought Zeta in 1999."))


@pytest.mark.parametrize(
    ("statement", "is_supported"),
    [
        ("Acme bought Zeta in 1999.", True),
        ("Acme has not kept the name.", True),
        ("Acme kept the name.", False),
        ("Acme never bought Zeta in 1999.", False),
    ],
)
def test_negation_applies_only_to_its_clause(statement, is_supported):
    quote = "Acme bought Zeta in 1999, but Acme has not kept the name."
    link = ChainLink("Acme", statement, SearchResult("1", "", quote), quote, is_extracted=False)
    with nullcontext() if is_supported else pytest.raises(DroppedError):
        checks.check_support(link)


def test_examples_are_sent_to_the_writer_and_how_to_questions_get_rubrics(three_hop_index, tmp_path):
    examples = write_rows(tmp_path / "examples.jsonl", [{"question": "how do i reset my pin"}])
    with FakeEndpoint(build_script(solutions=(AUTHOR,))) as server:
        run_model_writer(
            three_hop_index, tmp_path / "q.jsonl", server, count=2, single_hop=0.5, how_to=0.5, examples=examples
        )
    tasks = {task.extra["kind"]: task for task in read_tasks(tmp_path / "q.jsonl")}
    assert tasks["single_hop"].answers == [AUTHOR] and tasks["how_to"].is_chat
    assert tasks["how_to"].rubrics[0] == {"type": "judge", "text": f"The response conveys this: Read {BOOK}."}
    assert [get_judge_input(body)["examples"] for body in server.requests[::2]] == [["how do i reset my pin"]] * 2
    with FakeEndpoint(build_script(answer="Offer each customer 50 dollars.")) as server:
        summary = run_model_writer(three_hop_index, tmp_path / "r.jsonl", server, how_to=1)
    assert summary["funnels"]["how_to"]["dropped"] == {checks.UNSUPPORTED_ANSWER: 1}


def test_invalid_responses_are_counted_and_retried(three_hop_index, tmp_path):
    respond_correctly, bad_responses = build_script(), ["Sure! Here it is", {"entity": 3}, make_error(500)]
    with FakeEndpoint(lambda body: bad_responses.pop() if bad_responses else respond_correctly(body)) as server:
        with pytest.raises(RunError, match="all 1 attempts failed"):
            run_model_writer(three_hop_index, tmp_path / "q.jsonl", server)
        summary = run_model_writer(three_hop_index, tmp_path / "q.jsonl", server, per_seed=3)
    assert summary["funnels"]["multi_hop"] == {"entered": 3, "dropped": {REQUEST_FAILED: 2}, "kept": 1}


def test_spending_cap_stops_the_job_and_resuming_repeats_no_request(three_hop_index, tmp_path):
    options = {"prices": {"fake:writer": {"input": 0, "output": 1000}}, "reply_tokens": 10}  # $0.01 per request
    with FakeEndpoint(build_script()) as server:
        with pytest.raises(RunError, match="spending cap"):
            run_model_writer(three_hop_index, tmp_path / "q.jsonl", server, spending_cap=0.035, **options)
        assert len(server.requests) == 3
        summary = run_model_writer(three_hop_index, tmp_path / "q.jsonl", server, spending_cap=100, **options)
    assert (len(server.requests), summary["spending"][0]["cost"]) == (11, pytest.approx(0.11))


def test_attempts_run_concurrently_and_stop_after_consecutive_drops(toy_index, tmp_path):
    requests_overlap = threading.Event()

    def respond(body):
        if server.max_active_requests > 1:
            requests_overlap.set()
        requests_overlap.wait(timeout=10)
        return {"entity": "Nobody at all", "aliases": []}

    with FakeEndpoint(respond) as server:
        summary = synth(
            toy_index, tmp_path / "q.jsonl", writer="fake:w", patience=12, fill=False, **server.get_service_settings()
        )
    assert summary["funnels"]["multi_hop"]["dropped"] == {"no second passage confirms the seed": 12}
    assert server.max_active_requests > 1 and len(server.requests) == 12


def run_rule_writer(directory, passages, **settings):
    directory.mkdir(exist_ok=True)
    options = {"count": 50, "test_share": 0, "fill": False, "per_seed": 10, "agent": {"results": 1}} | NO_FORMATS
    summary = synth(build_test_index(directory, passages), directory / "q.jsonl", **options | settings)
    return {row["question"]: row for row in (read_jsonl(directory / "q.jsonl") if summary["files"] else [])}, summary


@pytest.fixture(scope="module")
def toy_index(tmp_path_factory):
    return build_test_index(tmp_path_factory.mktemp("world"), generate_toy_corpus(0, {"train": 1})[0])


def test_rule_writer_nests_descriptions_from_passages(tmp_path):
    rows, _ = run_rule_writer(tmp_path, FILM_PASSAGES, per_seed=1)
    row = rows["What is the birthplace of the director of the 1948 Italian drama film starring Ada Bell?"]
    assert (row["answers"], row["gold_ids"]) == (["Lodi", "Lodi, Italy"], ["Red Sky (film)", "Ugo Neri"])
    assert [link["entity"] for link in row["chain"]] == ["Lodi", "Ugo Neri", "Red Sky (film)"]
    sibling = (
        "Which 1952 French comedy film was directed by the director of the 1948 Italian drama film starring Ada Bell?"
    )
    assert rows[sibling]["answers"] == ["Blue Lake"]


@pytest.mark.parametrize(
    "other",
    [
        make_passage("Green Hill", "Green Hill is a 1948 Italian war film in which Ada Bell appears."),
        make_passage("Ugo Neri", "Ugo Neri was a film director. He was born in Como.") | {"id": "second"},
    ],
)
def test_ambiguous_question_is_rejected(tmp_path, other):
    rows, summary = run_rule_writer(tmp_path, [*FILM_PASSAGES, other])
    assert not [question for question in rows if "birthplace" in question]
    assert summary["funnels"]["multi_hop"]["dropped"][checks.AMBIGUOUS_ANSWER]


@pytest.mark.parametrize(
    "passage",
    [
        make_passage(
            "Red Sky", "Red Sky is a 1948 Italian drama film starring Ada Bell, directed by Ugo Neri and Max Ott."
        ),
        make_passage(
            "Red Sky", "Red Sky is a 1948 Italian film starring Ada Bell, based on a play directed by Ugo Neri."
        ),
        make_passage("Red Sky", "Red Sky is a 1948 Italian film starring Ada Bell. It was not directed by Ugo Neri."),
        make_passage("Red Sky", "Red Sky is a 1948 Italian film starring Ada Bell. It was co-directed by Ugo Neri."),
        make_passage("Red Sky", "Red Sky is a 1948 Italian film starring Ada Bell and directed by Ugo Neri's son."),
    ],
)
def test_ambiguous_relation_is_skipped(tmp_path, passage):
    assert not run_rule_writer(tmp_path, [passage, *FILM_PASSAGES[2:]])[0]


@given(
    st.text(max_size=20),
    st.lists(st.sampled_from([*" ".join(passage["text"] for passage in FILM_PASSAGES).split(), *'(),;"\n'])),
)
def test_extracted_facts_quote_their_passage(title, words):
    text = " ".join(words)
    for passage in (SearchResult("1", title, text), SearchResult("1", "Red Sky", f"Red Sky is a {text}")):
        assert all(fact.sentence in passage.text and fact.value for fact in parse_passage_facts(passage).facts)


def test_namesake_is_not_linked(tmp_path):
    namesake = make_passage("Ugo Neri (politician)", "Ugo Neri (born 3 May 1901) is an Italian politician.")
    assert not run_rule_writer(tmp_path, [FILM_PASSAGES[0], namesake])[0]


def test_mixture_is_trainable_and_split_by_entity(toy_index, tmp_path):
    summary = synth(
        toy_index, tmp_path / "q.jsonl", count=120, single_hop=0.6, unanswerable=0.1, test_share=0.2, **NO_FORMATS
    )
    train, test = read_tasks(tmp_path / "q.jsonl"), read_tasks(tmp_path / "q.test.jsonl")
    assert (len(train), len(test), summary["kinds"]["unanswerable"]) == (96, 24, 12) and summary["kinds"][
        "multi_hop"
    ] >= 10
    train_keys, test_keys = (
        {link[key] for task in split for link in task.extra["chain"] for key in ("entity", "source")}
        for split in (train, test)
    )
    assert not {name for name in train_keys & test_keys if not name.isdigit()}
    for task in train + test:
        assert task.answerable != (task.extra["chain"][0]["source"] in task.hidden_ids)
        assert task.answerable == bool(task.answers) and not contains_phrase(
            task.question, task.extra["chain"][0]["entity"]
        )
    answerable = write_rows(tmp_path / "a.jsonl", [row for row in read_jsonl(tmp_path / "q.jsonl") if "answers" in row])
    searchtune.demos(answerable, toy_index, tmp_path / "demos.jsonl")
    assert len(read_jsonl(tmp_path / "demos.jsonl")) >= 0.9 * len(read_jsonl(answerable))


def test_killed_job_resumes_to_identical_files(toy_index, tmp_path, monkeypatch):
    synth(toy_index, tmp_path / "uninterrupted.jsonl", count=20)
    generate_question = QuestionGenerator.generate_question
    calls = Counter()

    async def generate_until_killed(self, kind, seed):
        calls[kind, seed] += 1
        if calls.total() == 50:
            raise OSError("killed")
        return await generate_question(self, kind, seed)

    monkeypatch.setattr(QuestionGenerator, "generate_question", generate_until_killed)
    with pytest.raises(OSError, match="killed"):
        synth(toy_index, tmp_path / "q.jsonl", count=20)
    with (tmp_path / "q.jsonl.ledger/attempts.jsonl").open("a") as journal:
        journal.write('{"attempt": ["multi')
    synth(toy_index, tmp_path / "q.jsonl", count=20)
    assert read_jsonl(tmp_path / "q.jsonl") == read_jsonl(tmp_path / "uninterrupted.jsonl")
    assert calls.total() - len(calls) == 1
    with pytest.raises(InputError, match="already exists"):
        synth(toy_index, tmp_path / "q.jsonl", count=21)


def test_generic_documents_yield_single_hop_and_how_to_questions(tmp_path, capsys):
    passages = [
        {"text": f"The warranty on model K{number} lasts for {number + 30} months from delivery."}
        for number in range(6)
    ]
    passages += [
        {"title": "Manual", "text": f"Spare parts for pump P{number} are sent from depot {number + 70}."}
        for number in range(6)
    ]
    passages += [{"title": "How to descale the kettle", "text": "1. Pour in vinegar.\n2. Boil it.\n3. Rinse twice."}]
    index, output_file = (
        build_test_index(tmp_path, [*passages, {"text": "?"}, {"text": "これは文です。"}]),
        tmp_path / "q.jsonl",
    )
    (tmp_path / "style.txt").write_text("where is my order\n")
    flags = [
        "--count",
        40,
        "--how-to",
        0.1,
        "--test-share",
        0,
        "--formats.share",
        0,
        "--examples",
        tmp_path / "style.txt",
    ]
    run_cli("data", "synth", "--search", index, "--out", output_file, *flags)
    assert "12 single-hop, 1 how-to" in capsys.readouterr().out
    tasks = {task.question: task for task in read_tasks(output_file)}
    cloze_tasks = [task for task in tasks.values() if task.answers]
    assert all(
        task.extra["chain"][0]["quote"].lower() in task.question.replace("____", task.answers[0].lower())
        for task in cloze_tasks
    )
    assert all(task.question.islower() and task.question.endswith('"') for task in cloze_tasks)
    rubrics = list(map(parse_rubric, tasks["how do i descale the kettle? list the steps."].rubrics))
    replies = ["1. Add some vinegar.\n2. Boil the kettle.\n3. Rinse it twice.", "vinegar boil rinse twice"]
    assert [all(rubric.check(reply, None)["met"] for rubric in rubrics) for reply in replies] == [True, False]


def test_near_duplicates_are_rejected():
    def make_row(question, answer="Oslo", source=None):
        return {"question": question, "chain": [{"entity": answer}], "gold_ids": [source or question]}

    first = make_row("Where was the director of the 1948 Italian drama film born?", source="p")
    rows = [first, make_row(first["question"].upper(), "Rome"), make_row(first["question"].replace("drama ", ""))]
    rows += [make_row("Which capital?", source="p"), make_row("Which capital?"), make_row(rows[2]["question"], "Rome")]
    assert list(map(QuestionDeduplicator().add_if_new, rows)) == [True, False, False, False, True, True]


def test_invalid_input_is_rejected_before_any_output(toy_index, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    for settings, message in [
        ({"seeds": tmp_path / "empty.txt"}, "no queries"),
        ({"examples": tmp_path / "none.txt"}, "none.txt: No such file"),
        ({"seeds": write_rows(tmp_path / "s.jsonl", [{"topic": "x"}])}, "line 1: a row needs a `query`"),
        ({"single_hop": 0.8, "how_to": 0.3}, "more than 1"),
        ({"kinds": {"riddle": 1}}, "the kinds are"),
        ({"kinds": {"uncovered": 1}}, "need a `writer`"),
        ({"style": "documentation", "how_to": 0.1}, "set weights in `kinds`"),
        ({"max_links": 2}, "3 or 4 links"),
        ({"formats": {"languages": ["Klingon"]}}, "Klingon"),
        ({"test_out": tmp_path / "q.jsonl"}, "separate files"),
    ]:
        with pytest.raises(InputError, match=message):
            synth(toy_index, tmp_path / "q.jsonl", **settings)
    assert not list(tmp_path.glob("q.*"))


def test_queries_parse_identically_from_text_and_csv(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffZürich trams\r\n\r\n  otters \r\notters".encode())
    (tmp_path / "b.csv").write_bytes("\ufeffId;Query\r\n1;Zürich trams\r\n2;otters\r\n".encode())
    assert read_queries(tmp_path / "a.txt") == read_queries(tmp_path / "b.csv") == ["Zürich trams", "otters"]


def test_format_request_is_checked_by_its_rubrics(tmp_path):
    rows = [{"question": f"Question {number}?", "answers": ["Oslo"]} for number in range(60)]
    source = write_rows(tmp_path / "in.jsonl", [*rows, {"question": "Who?", "answerable": False}])
    funnel = formats(source, tmp_path / "out.jsonl", share=0.7, languages=["de"])
    tasks = read_tasks(tmp_path / "out.jsonl")
    formatted_tasks = [task for task in tasks if task.rubrics]
    assert (funnel["entered"], len(tasks), funnel["kept"]) == (61, 61, len(formatted_tasks)) and 30 < len(
        formatted_tasks
    ) < 55
    assert {task.extra["format"] for task in formatted_tasks} == {"list", "table", "json", "length", "language"}
    for task in formatted_tasks:
        first = task.rubrics[0]
        if task.extra["format"] == "language":
            assert first == {"type": "language", "language": "German"} and "in German" in task.question
            continue
        reply = {
            "list": "1. Oslo" if "numbered" in task.question else "- Oslo",
            "table": "| {} | {} |\n|-|-|\n| a | b |".format(*[*task.question.split('"')[1::2], "", ""][:2]),
            "json": json.dumps(dict.fromkeys(task.question.split('"')[1::2], "Oslo")),
            "length": "Oslo. " * first.get("min", 0),
        }[task.extra["format"]]
        met = [
            all(parse_rubric(rubric).check(text, None)["met"] for rubric in task.rubrics) for text in (reply, "Oslo")
        ]
        assert met == [True, False] and task.answers == ["Oslo"] and task.question.startswith("Question ")
    assert formats(tmp_path / "out.jsonl", tmp_path / "again.jsonl", share=0.7)["kept"] == 0
