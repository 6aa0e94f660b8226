"""The HTML report, rendered in Chromium, and the log sampling behind it."""

import json
import re
import shutil
import tracemalloc
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune.report import charts, sample, verdict
from searchtune.report.logs import LogReader
from searchtune.report.reward_terms import explain_group_advantages, iter_reward_terms
from searchtune.rewards.reward import RolloutOutcome
from searchtune.settings.reward import RewardSettings
from searchtune.types import Grade, StopReason, SupportResult, Task, Trajectory
from searchtune.utils.run_directory import open_run_directory
from tests.support.browser import browser  # noqa: F401
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, make_completion
from tests.support.rewards import score_with_advantages

MARKUP = "<b>x</b></script><script>window.ran = 1</script><img src=x.png onerror='window.ran = 1'><!--<script> &amp;"
INVENTED_SENTENCE = "Enterprise customers get a <b>refund</b> (45 days) from Oracle [1]."


def write_rl_stage(
    directory,
    steps=3,
    groups=2,
    size=3,
    passage=MARKUP,
    get_accuracy=lambda step: 0.5,
    planned_steps=None,
    support=None,
    **reward,
):
    """In each step, group 0 is all incorrect. In other groups, rollout 0 is correct, 1 is over budget, 2 abstains."""
    rows = []
    settings = RewardSettings(**reward)
    for step in range(1, steps + 1):
        for group in range(groups):
            grades = [Grade.CORRECT, Grade.INCORRECT, Grade.ABSTAINED][:size] if group else [Grade.INCORRECT] * size
            outcomes = [RolloutOutcome(grade, 1, 20, 10, 0.6 + step / 1000, support) for grade in grades]
            for index, score in enumerate(score_with_advantages(outcomes, settings, Random(0))):
                function = {"name": "search_web", "arguments": {"query": f"query {step}.{group}.{index}"}}
                messages = [
                    {"role": "user", "content": "Hello"},
                    {"role": "assistant", "content": "An earlier reply"},
                    {"role": "user", "content": f"Question {step}.{group} {MARKUP}"},
                    {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
                    {"role": "tool", "content": passage, "result_ids": [MARKUP]},
                    {"role": "assistant", "content": "Answer: red", "reasoning_content": "Hmm"},
                ]
                stop = StopReason.OVER_BUDGET if group and index == 1 else StopReason.ANSWERED
                episode = Trajectory(Task(f"t{group}", messages[:3]), 2, messages, stop_reason=stop, calls=1)
                grader_fields = {
                    "reason": f"Because {MARKUP}",
                    "rubrics": [{"rubric": MARKUP, "met": False, "reason": "No."}],
                }
                rows.append({"step": step, "group": group} | vars(score) | grader_fields | episode.summary())
    config = {"stage": "rl", "steps": planned_steps or steps, "reward": settings.dump_all()}
    with open_run_directory(directory, config | {"fingerprints": {"preference_model": "digest"}}):
        write_rows(directory / "rollouts.jsonl", rows)
        metrics = [
            {
                "step": step,
                "qa_base": get_accuracy(step),
                "calls": 1 + step / 10,
                "preference": 0.6,
                "support": support and support.score,
                "length": 50 + step % 2,
                f"term_{MARKUP}": 0,
            }
            for step in range(1, steps + 1)
        ]
        write_rows(directory / "metrics.jsonl", metrics)
    return directory


def read_report_groups(page):
    text = re.search('<script id="rollouts" type="application/json">(.*?)</script>', page.read_text())[1]
    return [group for source in json.loads(text) for group in source["groups"]]


def respond(body):
    """`good` searches unless its budget is 0, and is then correct. `poor` never searches, and is 25% correct."""
    messages = body["messages"]
    number = int(re.search(r"\d+", messages[1]["content"])[0])
    calls = body.get("tool_choice") == "none" or not messages[0]["content"].endswith(" 0.")
    if body["model"] == "good" and messages[-1]["role"] == "user" and calls:
        function = {"name": "search_web", "arguments": '{"query": "colour"}'}
        return make_completion(None, "tool_calls", tool_calls=[{"id": "c", "type": "function", "function": function}])
    return "Answer: red" if "red" in messages[-1]["content"] or number % 4 == 0 else f"{MARKUP}\nAnswer: blue"


@pytest.fixture(scope="module")
def eval_directory(tmp_path_factory):
    """Evaluations of two models (`both`), one model (`poor`, `good`), and different tasks (`other`)."""
    directory = tmp_path_factory.mktemp("evaluated")
    passages = write_rows(directory / "passages.jsonl", [{"id": "p", "title": "colour", "text": f"red {MARKUP}"}])
    searchtune.index(passages, directory / "index")
    rows = [{"question": f"Colour {number}?", "answers": ["red"], "topic": MARKUP} for number in range(20)]
    tasks = write_rows(directory / "tasks.jsonl", rows)
    with FakeEndpoint(respond) as server:
        grading = server.get_service_settings() | {"prices": {"fake:good": {"input": 10, "output": 100}}}
        for name, models, task_file in (
            ("both", ["poor", "good"], tasks),
            ("poor", ["poor"], tasks),
            ("good", ["good"], tasks),
            ("other", ["good"], write_rows(directory / "other.jsonl", rows[:2])),
        ):
            models_by_name = {model: f"fake:{model}" for model in models}
            options = {"budgets": [0, 2] if name == "both" else [2], "by": ["topic"], "grading": grading}
            searchtune.evaluate(models_by_name, task_file, directory / "index", directory / name, **options)
    return directory


def respond_with_citations(body):
    """An agent searches once. `inventive` adds a sentence that no passage supports, and `honest` refuses question 0."""
    messages = body["messages"]
    if body.get("tools") and messages[-1]["role"] == "user":
        query = "backups" if body["model"] == "inventive" else "vacuum"
        function = {"name": "search_web", "arguments": json.dumps({"query": query})}
        return make_completion(None, "tool_calls", tool_calls=[{"id": "c", "type": "function", "function": function}])
    if body["model"] == "inventive":
        return f"Backups run every night [1]. {INVENTED_SENTENCE}"
    return "I don't know." if "question 0" in messages[1]["content"] else "Vacuum reclaims storage [1]."


@pytest.fixture(scope="module")
def docs_directory(tmp_path_factory):
    """Evaluations of cited prose: `labelled` has two agents, and `unlabelled` one agent and its RAG baseline."""
    directory = tmp_path_factory.mktemp("docs")
    passages = [{"id": "v", "text": "Vacuum reclaims storage."}, {"id": "b", "text": "Backups run every night."}]
    searchtune.index(write_rows(directory / "passages.jsonl", passages), directory / "index")
    questions = [{"question": f"What does vacuum do (question {number})?"} for number in range(3)]
    with FakeEndpoint(respond_with_citations) as server:
        for name, models, labels in (
            ("labelled", ["inventive", "honest"], {"answers": ["reclaims storage"], "gold_ids": ["v"]}),
            ("unlabelled", ["honest"], {}),
        ):
            searchtune.evaluate(
                {model: f"fake:{model}" for model in models},
                write_rows(directory / f"{name}.jsonl", [question | labels for question in questions]),
                directory / "index",
                directory / name,
                rag_baseline=not labels,
                budgets=[2],
                agent={"result_template": "[{rank}] {text}"},
                grading=server.get_service_settings(),
            )
    return directory


@pytest.fixture(scope="module")
def shared_page(browser):  # noqa: F811
    """`errors` collects console output, uncaught exceptions and network requests."""
    page = browser.new_page(has_touch=True)
    page.errors = []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: request.is_navigation_request() or page.errors.append(request.url))
    return page


@pytest.fixture
def open_report(shared_page):
    """Opens a report. Teardown asserts no console output, no network request and no injected script execution."""

    def open_page(path, width=1280):
        shared_page.set_viewport_size({"width": width, "height": 720})
        shared_page.goto(path.resolve().as_uri())
        return shared_page

    shared_page.errors.clear()
    yield open_page
    assert (shared_page.errors, shared_page.evaluate("window.ran")) == ([], None)


def is_in_viewport(locator):
    """Whether the element's centre is on screen, and not clipped by a scroll container."""
    return locator.evaluate("""element => {
        const { x, y, width, height } = element.getClientRects()[0];
        return document.elementFromPoint(x + width / 2, y + height / 2) === element;
    }""")


def get_verdict_items(page, kind):
    return page.locator(".comparison").first.locator(f".verdict .{kind} li").all_text_contents()


def test_rollout_shows_queries_results_trained_spans_reward_and_stop_reason(tmp_path, open_report):
    page = open_report(searchtune.write_report(write_rl_stage(tmp_path / "<b>x")))
    page.wait_for_selector(".rollout")
    assert "Not trained on: its advantage is 0" in page.inner_text(".rollout")
    assert not page.locator(".trained").count()
    assert "No rollout is correct, so the tool and length penalties are left out" in page.inner_text(".task-info")
    page.select_option("[name=order]", "highest")
    page.wait_for_selector(".trained")
    first, second, _ = page.locator(".rollout").all()
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    assert first.locator(".trained .text").all_inner_texts() == ["query 3.1.0", "Hmm", "Answer: red"]
    assert first.locator(".context .text").all_inner_texts() == [MARKUP]
    assert "An earlier reply" in page.text_content(".task-info .turn:not(.trained) >> nth=1")
    assert [cell.replace("\N{MINUS SIGN}", "-") for cell in first.locator("td + td").all_inner_texts()] == [
        "+0.603",
        "0.000",
        "-0.032",  # 0.05 (1 - 1/e), for twice the reference's length
        "+0.571",
        "+0.481",  # the others have -0.15
    ]
    assert "No rollout is correct" not in page.inner_text(".task-info")
    assert re.search(r"Wrong-answer offset 1.5 . 0.1\s+.*\s+.0.150\s+Tool penalty\s0.000", second.inner_text())
    assert not page.is_visible("[name=unsupported]")
    assert f"Grader: Because {MARKUP}" in first.inner_text()
    assert "Stop: over budget" in second.inner_text()
    assert page.inner_text("h1") == "<b>x"
    assert f"Term: {MARKUP}" in page.inner_text("#rl")
    assert (page.locator("b, img").count(), page.locator("script").count()) == (0, 2)


def test_filters_apply_individually_and_combined(tmp_path, open_report):
    page = open_report(searchtune.write_report(write_rl_stage(tmp_path, steps=10)))
    assert (page.inner_text("#count"), page.locator(".group").count()) == ("60 rollouts in 20 groups", 15)
    page.click("#more")
    assert (page.locator(".group").count(), page.is_visible("#more")) == (20, False)
    for name, value, count in (
        ("outcome", "incorrect", "40 rollouts in 20 groups"),
        ("stop_reason", "over_budget", "10 rollouts in 10 groups"),
        ("step", "10", "1 rollout in 1 group"),
        ("outcome", "correct", "No rollout on this page passes these filters."),
    ):
        page.select_option(f"[name={name}]", value)
        assert page.inner_text("#count") == count
    page.reload()
    page.check("[name=mixed]")
    assert page.inner_text("#count") == "30 rollouts in 10 groups"
    page.fill("[name=text]", "QUERY 7.1.2")
    page.press("[name=text]", "Enter")
    assert (page.inner_text("#count"), page.inner_text("mark")) == ("1 rollout in 1 group", "query 7.1.2")
    assert page.locator(".rollout.unmatched").count() == 2
    page.fill("[name=text]", "([")
    assert not page.locator(".group").count()


def test_tooltip_persists_after_a_tap_and_filter_matches_scroll_into_view(tmp_path, open_report):
    directory = write_rl_stage(tmp_path, passage="A result.\n" * 40 + "Set max_connections.\n" + "A result.\n" * 40)
    page = open_report(searchtune.write_report(directory), width=360)
    for figure in page.locator("figure").all()[1:3]:
        figure.locator("g circle").last.tap(force=True)
    assert page.locator(".tooltip:visible").all_inner_texts() == ["1.3 at step 3"]
    page.tap("#rl h2")
    assert not page.locator(".tooltip:visible").count()

    page.select_option("[name=outcome]", "abstained")  # the third rollout, which is off screen to the right
    page.fill("[name=text]", "max_connections")
    match = page.locator(".rollout:not(.unmatched) mark")
    match.wait_for()
    column, text, box = (
        locator.bounding_box()
        for locator in (page.locator(".rollout").last, page.locator(".text:has(mark)").last, match)
    )
    assert 0 <= column["x"] <= 360 - column["width"]
    assert text["y"] <= box["y"] <= text["y"] + text["height"] - box["height"]
    page.locator("[name=text]").evaluate("element => element.scrollIntoView({block: 'end'})")
    assert not is_in_viewport(match)
    page.press("[name=text]", "Enter")
    assert is_in_viewport(match)


def test_content_security_policy_blocks_an_injected_script(tmp_path, open_report):
    path = searchtune.write_report(write_rl_stage(tmp_path))
    path.write_text(path.read_text().replace("</body>", "<script>window.ran = 1</script></body>"))
    page = open_report(path)
    assert page.evaluate("window.ran") is None
    assert "Content Security Policy" in page.errors.pop()


def test_verdict_comes_first_and_separates_significant_changes_from_noise(eval_directory, open_report):
    page = open_report(eval_directory / "both" / "report.html")
    assert page.locator("h2").all_inner_texts() == ["Verdict", "Evaluation", "Trajectories", "Settings"]
    assert "good against poor" in page.inner_text(".comparison summary")
    headlines = page.locator(".headlines").first.locator("> span").all_inner_texts()
    assert headlines[0] == "Accuracy 25.0% → 100.0% better"
    assert sum(text.startswith(("Calls", "Tokens", "Model cost")) for text in headlines) == 1
    assert re.match(r"Accuracy \+75.0 pts\s+25.0% → 100.0%", get_verdict_items(page, "better")[0])
    assert re.match(r"Tokens \+110\s+110 → 220", get_verdict_items(page, "worse")[0])
    assert any(text.startswith("Needless refusal") for text in get_verdict_items(page, "unclear"))
    assert "The cost is unknown for poor." in page.inner_text("#eval")

    budget, cost = page.locator("figure").all()[:2]
    budget.locator(".color-1 circle").last.hover(force=True)
    assert budget.locator(".tooltip").inner_text() == "good: 100% (83.9% to 100%) at budget 2"
    cost.locator(".color-1 circle").last.hover(force=True)  # two turns of 100 tokens in and 10 out
    assert cost.locator(".tooltip").inner_text().endswith("at 0.4¢, budget 2")
    assert not cost.locator("svg .color-0").count()
    page.hover("#eval h2")
    assert not page.locator(".tooltip:visible").count()

    page.check("[name=mixed]")
    assert page.inner_text("#count") == "30 rollouts in 15 groups"
    page.wait_for_selector(".rollout")
    assert page.locator(".rollout h4").all_inner_texts() == ["poor", "good"]
    assert "<b>x</b></script>" in page.inner_text(".rollout .context")
    assert (page.locator("b, img, .trained").count(), page.locator("script").count()) == (0, 2)
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_selector("figure svg[width='294']")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_evaluation_shows_support_unsupported_sentences_and_cited_passages(docs_directory, open_report):
    page = open_report(docs_directory / "labelled" / "report.html")
    assert {"Accuracy", "Support", "Citation precision", "Citation recall"} <= set(
        page.locator("#eval table").first.locator("th").all_inner_texts()
    )
    assert "Support against tokens" in page.inner_text("#eval")
    page.check("[name=unsupported]")
    assert page.inner_text("#count") == "3 rollouts in 3 groups"
    page.wait_for_selector(".rollout")
    assert page.locator(".rollout .unsupported").all_inner_texts() == [INVENTED_SENTENCE]
    rollout = page.locator(".rollout").first
    assert rollout.locator(".sampled .text").last.inner_text() == f"Backups run every night [1]. {INVENTED_SENTENCE}"
    assert rollout.locator(".support").inner_text().endswith("citation precision 50% · citation recall 50%")
    assert rollout.locator(".cited p").all_text_contents() == ["[1] Backups run every night."]
    page.fill("[name=text]", "refund")
    assert page.inner_text(".rollout .unsupported mark") == "refund"
    assert not page.locator("b").count()


def test_gold_ids_hint_is_shown_only_if_no_model_has_recall(docs_directory, tmp_path):
    directory = shutil.copytree(docs_directory / "labelled", tmp_path / "eval")
    summary = json.loads((directory / "summary.json").read_text())
    assert [result["measures"]["recall"]["value"] for result in summary["results"]] == [0, 1]
    assert "gold_ids" not in (directory / "report.html").read_text()
    summary["results"][1]["measures"]["recall"]["value"] = 0
    (directory / "summary.json").write_text(json.dumps(summary))
    assert "gold_ids" in searchtune.write_report(directory).read_text()


def test_unlabelled_questions_and_rag_results_are_shown_without_accuracy(docs_directory, open_report):
    page = open_report(docs_directory / "unlabelled" / "report.html")
    assert "honest against honest (RAG)" in page.inner_text(".comparison summary")
    assert page.inner_text(".headlines").startswith("Support")
    assert "Accuracy" not in page.inner_text("body")
    assert set(page.locator("[name=outcome] option").all_inner_texts()) == {"all", "abstained", "unlabelled"}
    page.select_option("[name=outcome]", "abstained")
    assert page.inner_text(".question") == "What does vacuum do (question 0)?"
    page.wait_for_selector(".rollout")
    assert page.locator(".rollout h4").all_inner_texts() == ["honest (RAG)", "honest"]
    assert page.locator(".rollout .context .text").all_inner_texts() == ["[1] Vacuum reclaims storage."] * 2


def test_rl_shows_the_support_penalty_and_curve(tmp_path, open_report):
    directory = write_rl_stage(tmp_path, support=SupportResult(0.25, ["Answer: red"], None, 0))
    page = open_report(searchtune.write_report(directory))
    assert "Support" in page.locator("figcaption").all_inner_texts()
    page.select_option("[name=order]", "highest")
    page.wait_for_selector(".trained")
    rollout = page.locator(".rollout").first
    assert rollout.locator(".unsupported").all_inner_texts() == ["Answer: red"]
    assert re.search(r"Support penalty\s+Unsupported sentences: 1, which costs 50%.*\s+.0.30[12]", rollout.inner_text())
    assert rollout.locator(".support").inner_text() == "Support 25% · citation recall 0%"


def test_runs_are_paired_only_if_their_tasks_match(eval_directory, tmp_path, open_report, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("report", eval_directory / "good", eval_directory / "poor", eval_directory / "other") == 0
    page = open_report(tmp_path / "comparison.html")
    assert re.match(r"Accuracy -75.0 pts\s+100.0% → 25.0%", get_verdict_items(page, "worse")[0])
    assert "different tasks" in page.inner_text(".comparison >> nth=1")
    page.select_option("[name=source]", label="other: Evaluation")
    assert page.inner_text("#count") == "2 rollouts in 2 groups"


def test_training_metrics_are_compared_within_and_between_runs(tmp_path, open_report):
    flat = write_rl_stage(tmp_path / "a" / "rl", steps=30, get_accuracy=lambda step: 0.5 + step % 2 / 10)
    rising = write_rl_stage(tmp_path / "b" / "rl", steps=30, get_accuracy=lambda step: step / 30)
    page = open_report(searchtune.write_report(rising))
    titles = [
        [text.split(" +")[0] for text in get_verdict_items(page, kind)] for kind in ("better", "worse", "unclear")
    ]
    assert titles == [["Accuracy"], ["Calls an episode"], ["Preference score", "Tokens written"]]
    page = open_report(searchtune.write_report(flat, rising, out=tmp_path / "new" / "both.html"))
    assert "b/rl against a/rl" in page.inner_text(".comparison summary")
    assert "55.0% → 85.0%" in get_verdict_items(page, "better")[0]
    page.wait_for_selector("figure svg")
    assert page.locator("figure").first.locator(".line").count() == 2


def test_trend_false_positive_rate_is_at_most_five_percent():
    rng = Random(0)
    window_pairs = [[[{"step": 1, "loss": rng.gauss(0, 1)} for _ in range(5)] for _ in range(2)] for _ in range(2000)]
    false_positive_count = sum(
        next(verdict._compute_trends("sft", *pair)).verdict != "unclear" for pair in window_pairs
    )
    assert 20 < false_positive_count <= 100


def test_report_renders_for_a_running_job(eval_directory, tmp_path, open_report):
    with open_run_directory(tmp_path, {"stage": "run"}):
        page = open_report(searchtune.write_report(tmp_path))
        assert page.inner_text(".stages").count("not begun") == 3
        write_rl_stage(tmp_path / "rl", planned_steps=50)
        shutil.copytree(eval_directory / "both", tmp_path / "eval", ignore=shutil.ignore_patterns("summary.json"))
        for name in ("rl/metrics.jsonl", "rl/rollouts.jsonl", "eval/rollouts.jsonl"):
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        page = open_report(searchtune.write_report(tmp_path))
    assert "2 of 50 steps" in page.inner_text(".stages")
    assert page.inner_text("#count") == "17 rollouts in 6 groups"
    assert "Damaged" not in page.inner_text("#trajectories")
    assert "Evaluation unfinished" in page.inner_text(".stages")
    assert page.locator("#eval tr").last.locator("td").all_inner_texts()[2:5] == ["2", "19", "100.0%"]


def test_evaluation_with_an_added_budget_is_unfinished(eval_directory, tmp_path):
    config = shutil.copytree(eval_directory / "good", tmp_path / "eval") / "config.toml"
    assert ">finished<" in searchtune.write_report(config.parent).read_text()
    config.write_text(config.read_text().replace("budgets = [", "budgets = [7,"))
    assert "unfinished, with its earlier results" in searchtune.write_report(config.parent).read_text()


def test_report_shows_suites_and_thresholds(eval_directory, tmp_path, open_report):
    with FakeEndpoint(respond) as server:
        options = {
            "suites": ["tool_calls"],
            "require": ["accuracy>=0.5"],
            "grading": server.get_service_settings(),
            "limit": 4,
        }
        models = ["fake:good", "fake:poor"]
        searchtune.evaluate(models, eval_directory / "tasks.jsonl", eval_directory / "index", tmp_path, **options)
    page = open_report(tmp_path / "report.html")
    assert re.match(r"A threshold is missed\s+FAILED: accuracy>=0.5", page.inner_text(".comparison"))
    page.select_option("[name=suite]", "tool_calls")
    page.select_option("[name=outcome]", "incorrect")  # `good` calls its tool even where that is forbidden
    page.select_option("[name=model]", "fake:good")
    assert page.inner_text("#count") == "4 rollouts in 4 groups"
    page.select_option("[name=model]", "fake:poor")
    assert not page.locator(".group").count()


def test_reward_terms_sum_to_the_logged_rewards(toy, tmp_path):
    (tmp_path / "bonus.py").write_text("def bonus(group):\n    return [0.25] * len(group.scores)\n")
    for name, reward in (("gate", {"functions": [f"{tmp_path}/bonus.py:bonus"]}), ("sum", {"combine": "sum"})):
        searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path / name, steps=1, prompts=2, group_size=4, reward=reward)
        rollouts = [
            rollout for group in read_report_groups(tmp_path / name / "report.html") for rollout in group["rollouts"]
        ]
        logged_rows = read_jsonl(tmp_path / name / "rollouts.jsonl")
        totals = [sum(value for _, value, _ in rollout["terms"]) for rollout in rollouts]
        assert totals == pytest.approx([row["reward"] for row in logged_rows])
        assert [rollout["trained"] for rollout in rollouts] == [bool(row["advantage"]) for row in logged_rows]


@given(
    st.lists(
        st.builds(
            RolloutOutcome,
            st.sampled_from(Grade),
            st.integers(0, 5),
            st.integers(1, 30),
            st.just(10),
            st.sampled_from([0.2, 1.0]),
            st.sampled_from([None, SupportResult(1, [], None, 0), SupportResult(0.5, ["Invented."], 1, 1)]),
        ),
        min_size=2,
        max_size=4,
    ),
    st.builds(
        RewardSettings,
        combine=st.sampled_from(["gate", "sum"]),
        penalties=st.sampled_from(["anchored", "flat"]),
        loser_offset=st.sampled_from([0, 1.5]),
        support_weight=st.sampled_from([0, 1]),
        citation_weight=st.sampled_from([0, 0.2]),
    ),
)
def test_reward_terms_and_explanations_agree_with_the_reward(outcomes, settings):
    scores = score_with_advantages(outcomes, settings, Random(0))
    rows = [vars(score) | {"length": outcome.length} for score, outcome in zip(scores, outcomes, strict=True)]
    graded_rows = [row for row in rows if row["base"] is not None]
    note = explain_group_advantages(rows, settings)
    for row in graded_rows:
        terms = list(iter_reward_terms(row, rows, settings, has_preference_model=True))
        assert sum(term.value for term in terms) == pytest.approx(row["reward"])
        explanations = " ".join(term.explanation for term in terms)
        is_unsupported = bool(row["unsupported_sentences"] and settings.support_weight)
        uses_length = settings.penalties == "anchored" and not is_unsupported
        assert all(bool(term.explanation) == bool(term.value) for term in terms if term.label == "Support penalty")
        is_short_wrong_answer = not row["base"] and not row["abstained"] and row["length"] < 10
        assert ("giving up early" in explanations) == (uses_length and is_short_wrong_answer)
        assert ("times as long" in explanations) == (uses_length and row["length"] > 20)
        if not note:
            assert row["advantage"] == pytest.approx(row["reward"] - fmean(peer["reward"] for peer in graded_rows))
        assert "every advantage is 0" not in note or not row["advantage"]


def test_preference_is_charted_only_with_a_preference_model(tmp_path):
    directory = write_rl_stage(tmp_path, steps=15)
    assert "Preference score" in searchtune.write_report(directory).read_text()
    config = directory / "config.toml"
    config.write_text(config.read_text().replace('preference_model = "digest"', 'preference_model = ""'))
    assert "Preference score" not in searchtune.write_report(directory).read_text()


def test_distilled_rollouts_are_trained_without_an_advantage(tmp_path):
    config = write_rl_stage(tmp_path, steps=1, groups=1) / "config.toml"
    config.write_text(config.read_text() + '\n[distill]\nteacher = "teacher"\n')
    [group] = read_report_groups(searchtune.write_report(tmp_path))
    assert [(rollout["advantage"], rollout["trained"]) for rollout in group["rollouts"]] == [(0, True)] * 3


def test_large_log_is_sampled_in_complete_groups_selected_by_flags(tmp_path):
    directory = write_rl_stage(tmp_path, steps=50, groups=4)

    def get_sampled_steps(*flags):
        assert run_cli("report", directory, "--megabytes", 0.04, *flags) == 0
        groups = read_report_groups(directory / "report.html")
        assert all(len(group["rollouts"]) == 3 for group in groups)
        return [group["step"] for group in groups]

    steps = get_sampled_steps()
    assert sorted(set(steps)) == [1, 8, 15, 22, 29, 36, 43, 50]
    expected_text = f"{3 * len(steps)} of 600 rollouts are here, in whole groups; {600 - 3 * len(steps)} are left out"
    assert expected_text in (directory / "report.html").read_text()
    assert get_sampled_steps("--steps", "2, 48-48") == [2] * 4 + [48] * 4
    assert get_sampled_steps("--pick", "highest")[-6:] == [49] * 3 + [50] * 3
    assert get_sampled_steps("--text", "QUERY 17.2.1") == [17]
    assert get_sampled_steps("--steps", "5", "--stop-reason", "over_budget") == [5] * 3
    assert get_sampled_steps("--steps", "5", "--outcome", "ungraded") == []
    assert "Passing --steps 5 --outcome ungraded: 0." in (directory / "report.html").read_text()


def test_sampled_evaluation_groups_contain_all_models(eval_directory, tmp_path):
    groups = read_report_groups(
        searchtune.write_report(eval_directory / "both", out=tmp_path / "page.html", megabytes=0.02)
    )
    assert 1 < len(groups) < 40
    assert all([rollout["name"] for rollout in group["rollouts"]] == ["poor", "good"] for group in groups)


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_GROUPS", 20)
    peaks = []
    for groups in (20, 20, 400):
        directory = write_rl_stage(tmp_path / str(len(peaks)), groups=groups, size=1, passage="x" * 5000)
        tracemalloc.start()
        searchtune.write_report(directory, megabytes=0.1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000  # the log is 7 MB larger


def test_downsampled_curve_preserves_a_spike():
    line = charts._smooth_curve([(step, 99.0 if step == 4321 else 1.0) for step in range(1, 20_001)])
    assert (4321, 99.0) in line["raw"]
    assert len(line["raw"]) + len(line["points"]) <= 3 * charts.MAX_POINTS + 3


@given(st.lists(st.text() | st.just(', "messages": [{'), max_size=4), st.integers(0, 400))
def test_truncated_log_yields_only_complete_lines(tmp_path_factory, texts, byte_count):
    lines = [json.dumps({"reason": text, "messages": [{"content": text}]}, ensure_ascii=False) for text in texts]
    data = "".join(f"{line}\n" for line in lines).encode()
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    path.write_bytes(data[:byte_count])
    log = LogReader(path, {"reason"})
    assert [line.header["reason"] for line in log] == texts[: data[: byte_count + 1].count(b"\n")]
    assert not log.corrupt_count


def test_corrupt_lines_are_counted_and_invalid_input_is_rejected(tmp_path, capsys):
    directory = write_rl_stage(tmp_path / "rl")
    log = directory / "rollouts.jsonl"
    log.write_bytes(b"\0\0\xff\n[]\n\n" + log.read_bytes())
    assert (
        "all 18 rollouts are here. Damaged lines that were skipped: 2."
        in searchtune.write_report(directory).read_text()
    )
    before = log.read_bytes()
    for arguments, cause in (
        ([tmp_path], "not the --out of a run"),
        ([directory, "--steps", "9-3"], "such as 1,50-60"),
        ([directory, "--out", log], "is not a report"),
        ([directory, "--out", directory], "is not a report"),
    ):
        assert run_cli("report", *arguments) != 0
        assert cause in capsys.readouterr().err
    assert log.read_bytes() == before
    log.write_bytes(before.replace(b'"terms"', b'"parts"'))
    assert run_cli("report", directory) != 0
    assert "rollouts.jsonl: a line of the task 't0'" in capsys.readouterr().err
