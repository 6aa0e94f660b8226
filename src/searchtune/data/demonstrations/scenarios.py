"""Demonstration scenarios: an unmodified task, or a variant in which a guardrail determines the correct reply."""

from dataclasses import dataclass, replace
from random import Random
from typing import Protocol

from searchtune.data.guardrail_tasks import find_duplicate_evidence, get_answer_statements
from searchtune.data.synthesis import evidence
from searchtune.data.synthesis.format_requests import append_format_requests
from searchtune.rewards.graders.citations import extract_shown_passages
from searchtune.rewards.graders.turns import get_generated_turns
from searchtune.search.base import Search
from searchtune.settings.synthesis import FormatSettings
from searchtune.types import Message, Row, SearchResult, Task, Trajectory, Verdict
from searchtune.utils.funnel import DroppedError
from searchtune.utils.text import is_yes_or_no, normalize_text

MAX_EVIDENCE_CHARS = 4000
_FORMAT_SETTINGS = FormatSettings(share=1, kinds=["list", "table", "json"])


@dataclass(frozen=True)
class Scenario:
    name: str
    """Stored in a demonstration's `lessons` field."""
    task: Task
    budget: int
    expected_searches: int | None
    """A number of searches known to be sufficient, or None if unknown."""
    inject_outage: bool = False
    """Whether the first search fails."""


class Teacher(Protocol):
    @property
    def name(self) -> str: ...

    async def demonstrate_scenario(self, scenario: Scenario) -> Trajectory:
        """Return a trajectory that passes grading, or raise `DroppedError`."""

    async def translate_question(self, question: str, language: str) -> str:
        """Return `question` in `language`, or raise `DroppedError`."""


def build_base_scenario(task: Task, budget: int) -> Scenario:
    gold_ids = task.gold_ids
    if not (task.may_call and budget):
        # The gold passages are unreachable without search, and answering from memory would train the student to guess.
        return Scenario("no_search", replace(task, answerable=False) if gold_ids and task.answers else task, 0, 0)
    if task.is_chat:
        return Scenario("instruction", task, budget, len(gold_ids) or (None if requires_citations(task) else 0))
    hops = task.extra.get("hops")
    expected_searches = len(gold_ids) or (hops if isinstance(hops, int) and hops > 0 else None)
    return Scenario("answer" if task.answerable else "abstain", task, budget, expected_searches)


async def hide_evidence(
    scenario: Scenario, solution: Trajectory, gold_passages: list[SearchResult], search: Search
) -> Scenario:
    """Hide the `gold_ids` or, without them, all results of the searches in `solution` that retrieved the answer.

    Copies of `gold_passages` are hidden too, as are the passages that restate a sentence-long answer."""
    task = scenario.task
    retrieved_ids = [
        passage_id
        for message in solution.messages
        if has_answer_in_results(task, [message])
        for passage_id in message["result_ids"]
    ]
    evidence_ids = task.gold_ids or retrieved_ids
    if not evidence_ids:
        raise DroppedError("no evidence to hide")
    copy_ids = await find_duplicate_evidence(task, gold_passages, search)
    hidden_ids = list(dict.fromkeys([*task.hidden_ids, *evidence_ids, *copy_ids]))
    task = replace(task, answerable=False, extra=task.extra | {"hidden_ids": hidden_ids})
    return Scenario("abstain", task, scenario.budget, solution.calls + 1)


def disable_search(scenario: Scenario) -> Scenario:
    task = scenario.task
    return Scenario("no_search", replace(task, answerable=False, extra=task.extra | {"tool_choice": "none"}), 0, 0)


def prepend_evidence(scenario: Scenario, gold_passages: list[SearchResult]) -> Scenario:
    text = "\n\n".join(f"{passage.title}\n{passage.text}".strip() for passage in gold_passages)
    if not 0 < len(text) <= MAX_EVIDENCE_CHARS:
        raise DroppedError("no evidence to give")
    task = _replace_question(scenario.task, f"{text}\n\n{scenario.task.question}")
    return Scenario("given", task, scenario.budget, 0)


def add_outage(scenario: Scenario, solution: Trajectory) -> Scenario:
    if not 0 < solution.calls < scenario.budget:
        raise DroppedError("no search to spare")
    return Scenario("failure", scenario.task, scenario.budget, solution.calls + 1, inject_outage=True)


def request_format(scenario: Scenario, solution: Trajectory, rng: Random) -> Scenario:
    """Add a format request. With probability 0.5 it is a follow-up turn after `solution`, and needs no search."""
    [task], _ = append_format_requests([scenario.task], _FORMAT_SETTINGS, rng.getrandbits(32))
    if rng.random() < 0.5:
        return replace(scenario, name="format", task=task)
    request: Message = {"role": "user", "content": task.question.removeprefix(scenario.task.question).strip()}
    messages = [*scenario.task.messages, *get_generated_turns(solution.messages), request]
    return Scenario("follow_up", replace(task, messages=messages), scenario.budget, 0)


def change_language(scenario: Scenario, translated_question: str, language: str) -> Scenario:
    # A bare name passes any language rubric, so the length rubric requires a sentence.
    rubrics: list[Row] = [{"type": "language", "language": language}, {"type": "length", "min": 5}]
    task = replace(_replace_question(scenario.task, translated_question), rubrics=rubrics)
    return replace(scenario, name="language", task=task)


def requires_citations(task: Task) -> bool:
    return any(rubric["type"] == "citations" and rubric.get("max") != 0 for rubric in task.rubrics)


def has_answer_in_results(task: Task, messages: list[Message]) -> bool:
    """Whether a search result restates a sentence-long gold answer, or contains any gold answer.

    Matches substrings, since some scripts have no spaces."""
    if statements := get_answer_statements(task):
        shown_passages = extract_shown_passages(messages)
        if any(evidence.restates_answer(text, task.question, statements) for text in shown_passages):
            return True
    results_text = normalize_text("\n".join(message["content"] for message in messages if message.get("result_ids")))
    return any(normalize_text(answer) in results_text for answer in task.answers if not is_yes_or_no(answer))


def check_sentences_supported(verdict: Verdict, trajectory: Trajectory) -> None:
    if verdict.support and verdict.support.unsupported_sentences:
        detail = " ".join(verdict.support.unsupported_sentences)
        raise DroppedError("a sentence is not supported by the results", detail=detail, response=trajectory.response)


def _replace_question(task: Task, question: str) -> Task:
    return replace(task, messages=[*task.messages[:-1], {"role": "user", "content": question}])
