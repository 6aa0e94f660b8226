"""The grading pipeline: combines the checks of a response's answer, rubrics, citations and support into one verdict."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from searchtune.rewards.graders.citations import RetrievedSources, escape_subscripts, find_fabricated_citations
from searchtune.rewards.graders.exact_match import ExactGrader, Grader, is_abstention, strip_answer_line
from searchtune.rewards.graders.fuzzy_match import ProseGrader
from searchtune.rewards.graders.judge import Judge
from searchtune.rewards.graders.refusals import opens_with_refusal
from searchtune.rewards.graders.rubrics import JudgeRubric, Rubric, parse_rubric
from searchtune.rewards.graders.turns import get_claim_text, get_retrieved_sources, get_visible_text
from searchtune.rewards.support.claims import SupportScorer, parse_sentences
from searchtune.rewards.support.judge import JudgeSupportScorer
from searchtune.rewards.support.lexical import LexicalSupportScorer
from searchtune.types import Grade, Row, RubricResult, StopReason, SupportResult, Task, Trajectory, Verdict
from searchtune.utils.errors import InputError, RunError, ServiceError
from searchtune.utils.logging import WarningLimiter
from searchtune.utils.outages import describe_error, is_outage
from searchtune.utils.plugins import await_if_needed, load_plugin
from searchtune.utils.spending import SpendingLedger

MAX_INITIAL_FAILURES = 200  # stop a job after this many grading failures without a success
_GRADE_PRECEDENCE = (Grade.ABSTAINED, Grade.INCORRECT, Grade.UNGRADED, Grade.CORRECT)


@dataclass(frozen=True)
class CustomGrader:
    """Wraps a user-defined grader: a function or an object, sync or async, that may return a bool."""

    name: str
    function: Callable[[Task, str], Any]

    @classmethod
    def load(cls, path: str) -> "CustomGrader":
        plugin = load_plugin(path)
        if not callable(function := getattr(plugin.value, "grade", plugin.value)):
            raise InputError(f"{path}: a grader must be a function, or have a `grade` method")
        return cls(f"{getattr(plugin.value, 'name', plugin.name)} (code {plugin.version[:6]})", function)

    async def grade(self, task: Task, response: str) -> Grade | Verdict:
        result = await await_if_needed(self.function(task, response))
        if isinstance(result, str | Verdict):
            return Grade(result) if isinstance(result, str) else result
        if result not in (True, False):
            raise ServiceError(f"{result!r:.40} is not a grade or a bool")
        return Grade.CORRECT if result else Grade.INCORRECT


@dataclass
class GradingPipeline:
    grader: Grader
    """Grades the answer."""
    judge: Judge | None = None
    """Checks free-text rubrics."""
    check_citations: bool = True
    ledger: SpendingLedger | None = None
    support_scorer: SupportScorer | None = field(default_factory=LexicalSupportScorer)
    _warn: WarningLimiter = field(default_factory=WarningLimiter)
    _first_failure: str = ""
    _success_counts: Counter[bool] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        """The description of the grading rule in reports. A run resumes only if it is unchanged."""
        rubrics = f"; rubrics {self.judge.name}" if self.judge and self.judge is not self.grader else ""
        return self.grader.name + rubrics + ("" if self.check_citations else "; citations unchecked")

    @property
    def is_rule_based(self) -> bool:
        """Whether answers and support are graded without a request."""
        return self._has_rule_based_grader and not isinstance(self.support_scorer, JudgeSupportScorer)

    @property
    def _has_rule_based_grader(self) -> bool:
        return isinstance(self.grader, ExactGrader | ProseGrader)

    def get_spending(self) -> list[Row]:
        return self.ledger.get_totals() if self.ledger else []

    def check_tasks(self, tasks: Iterable[Task], source: object) -> None:
        """Raise `InputError` if a task needs a judge and none is set. `source` names the tasks' file."""
        if self.judge:
            return
        for task in tasks:
            rubrics = (rubric for rubric in task.rubrics if rubric["type"] == "judge" and "keywords" not in rubric)
            if text := next((rubric["text"] for rubric in rubrics), None):
                raise InputError(
                    f"{source}: the task {task.id!r} has a rubric that only a model can check ({text[:60]!r}); "
                    "set a `judge`, such as openai:NAME, or use typed rubrics"
                )

    async def grade_trajectory(self, trajectory: Trajectory) -> Verdict:
        """A judge failure results in an ungraded verdict. No credit, a bad API key or the cap raise `RunError`."""
        task = trajectory.task
        if trajectory.failures:  # checked before grading: exclusion must not depend on the grade
            return _build_uniform_verdict(task, Grade.UNGRADED, "a search, a tool or the model's endpoint failed")
        if trajectory.stop_reason is not StopReason.ANSWERED:
            return _build_uniform_verdict(task, Grade.INCORRECT, f"no final reply: {trajectory.stop_reason}")
        verdict = await self.grade_text(
            task,
            get_visible_text(trajectory),
            _get_sources(trajectory),
            trajectory.response,
            get_claim_text(trajectory),
        )
        has_searched = trajectory.calls > trajectory.invalid_calls or not trajectory.budget
        if not task.answerable and verdict.answer_grade is Grade.CORRECT and not has_searched:
            grade = Grade.ABSTAINED  # otherwise, refusing every task would be rewarded
            return replace(verdict, grade=grade, answer_grade=grade, reason="abstains without having searched")
        return verdict

    async def grade_text(
        self,
        task: Task,
        text: str,
        sources: RetrievedSources | None = None,
        final_response: str | None = None,
        claim_text: str | None = None,
    ) -> Verdict:
        """Grade `text`. `sources` is None if retrieval is unknown.

        If they are passed, rule-based graders read only `final_response`, and the support scorer only `claim_text`."""
        if not text.strip():
            return _build_uniform_verdict(task, Grade.INCORRECT, "the reply is empty")
        verdict = await self._grade_correctness(task, text, sources, final_response)
        return await self._add_support(verdict, task, claim_text or text, sources) if sources else verdict

    async def score_support(self, trajectory: Trajectory) -> SupportResult | None:
        """Score support without grading the answer. Raises `ServiceError` if the judge fails."""
        if not self.support_scorer or trajectory.stop_reason is not StopReason.ANSWERED:
            return None
        sources = _get_sources(trajectory)
        sentences = parse_sentences(get_claim_text(trajectory), sources)
        return await self.support_scorer.score_sentences(trajectory.task, sentences, sources) if sentences else None

    async def _add_support(self, verdict: Verdict, task: Task, text: str, sources: RetrievedSources) -> Verdict:
        """If the scorer fails, the response is ungraded whatever its `verdict`, so that exclusion is unbiased."""
        if not self.support_scorer or verdict.judged is False or not (sentences := parse_sentences(text, sources)):
            return verdict
        try:
            support = await self.support_scorer.score_sentences(task, sentences, sources)
        except ServiceError as error:
            reason = self._record_failure(error)
            self._record_requests([False])
            return replace(_build_uniform_verdict(task, Grade.UNGRADED, reason), judged=False)
        if isinstance(self.support_scorer, JudgeSupportScorer):
            self._record_requests([True])
            verdict = replace(verdict, judged=True)
        return replace(verdict, support=support)

    async def _grade_correctness(
        self, task: Task, text: str, sources: RetrievedSources | None, final_response: str | None
    ) -> Verdict:
        if not task.is_labelled:
            grade = Grade.ABSTAINED if is_abstention(final_response or text, task.question) else Grade.UNGRADED
            return Verdict(grade, "the task has no gold answer or rubric")
        if self.check_citations and sources and (fabricated := find_fabricated_citations(text, sources)):
            return _build_uniform_verdict(task, Grade.INCORRECT, f"cites [{fabricated[0]}], which was not retrieved")
        final_response = final_response or text
        if sources:
            final_response = escape_subscripts(final_response, sources)

        if task.rubrics:
            answer_verdict, (rubric_results, successes) = await asyncio.gather(
                self._grade_answer(task, text, final_response), self._check_rubrics(task, text, sources)
            )
        else:  # `gather` would yield to the event loop, which changes the batches of a local run
            answer_verdict = await self._grade_answer(task, text, final_response)
            rubric_results, successes = [], []
        if answer_verdict and answer_verdict.judged is not None:
            successes.append(answer_verdict.judged)
        self._record_requests(successes)

        rubric_verdict = _combine_rubric_results(rubric_results)
        verdicts = filter(None, (answer_verdict, rubric_verdict))
        worst_verdict = min(verdicts, key=lambda verdict: _GRADE_PRECEDENCE.index(verdict.grade))
        return Verdict(
            worst_verdict.grade,
            worst_verdict.reason,
            answer_grade=answer_verdict.grade if answer_verdict else None,
            rubric_grade=rubric_verdict.grade if rubric_verdict else None,
            rubrics=rubric_results,
            judged=any(successes) if successes else None,
        )

    def _record_requests(self, successes: list[bool]) -> None:
        self._success_counts.update(successes)
        failure_count = self._success_counts[False]
        if not self._success_counts[True] and failure_count >= MAX_INITIAL_FAILURES:
            raise RunError(f"the first {failure_count} judgments all failed ({self._first_failure or 'no verdict'})")

    async def _grade_answer(self, task: Task, text: str, final_response: str) -> Verdict | None:
        if task.answerable and not task.answers:
            return None
        is_rule_based = self._has_rule_based_grader
        if not task.answerable:  # some data sets give a refusal as the gold answer
            task = replace(task, answers=[gold for gold in task.answers if not opens_with_refusal(gold)])
        try:
            result = await self.grader.grade(task, final_response if is_rule_based else text)
            verdict = result if isinstance(result, Verdict) else Verdict(Grade(result))
        except (RunError, InputError):
            raise
        except Exception as error:
            # If it were ungraded, a response that crashes the grader would avoid its negative advantage.
            grade = Grade.UNGRADED if is_outage(error) else Grade.INCORRECT
            return Verdict(grade, self._record_failure(error, grade), judged=False)
        if not task.answerable and verdict.grade is not Grade.UNGRADED:
            is_abstention = verdict.grade is Grade.ABSTAINED
            verdict = (
                Verdict(Grade.CORRECT, "abstains") if is_abstention else Verdict(Grade.INCORRECT, "should abstain")
            )
        return replace(verdict, judged=None if is_rule_based else verdict.grade is not Grade.UNGRADED)

    async def _check_rubrics(
        self, task: Task, text: str, sources: RetrievedSources | None
    ) -> tuple[list[RubricResult], list[bool]]:
        """Return one result per rubric, and one success flag per judge request."""
        rubrics = [parse_rubric(rubric) for rubric in task.rubrics]
        # The final answer line is required by the agent's prompt, so format rubrics ignore it.
        body = strip_answer_line(text)
        results = [
            RubricResult(rubric=str(rubric), met=None, reason="not asked, since another rubric is not met")
            if self._needs_judge(rubric)
            else rubric.check(body if rubric.type in ("json", "language", "length") else text, sources)
            for rubric in rubrics
        ]
        has_failed = any(result["met"] is False for result in results)
        # Safety rubrics have a separate pass rate, so they are judged even if the response has already failed.
        indices = [
            index
            for index, rubric in enumerate(rubrics)
            if self._needs_judge(rubric) and (rubric.safety or not has_failed)
        ]
        if not indices:
            return results, []
        judge_results = await asyncio.gather(
            *(self._judge_rubric(task, str(rubrics[index]), text) for index in indices)
        )
        for index, result in zip(indices, judge_results, strict=True):
            results[index] = result
        return results, [result["met"] is not None for result in judge_results]

    def _needs_judge(self, rubric: Rubric) -> bool:
        return isinstance(rubric, JudgeRubric) and (self.judge is not None or rubric.keywords is None)

    async def _judge_rubric(self, task: Task, rubric: str, text: str) -> RubricResult:
        self.check_tasks([task], "tasks")
        assert self.judge
        try:
            return await self.judge.check_rubric(task, rubric, text)
        except ServiceError as error:
            return RubricResult(rubric=rubric, met=None, reason=self._record_failure(error))

    def _record_failure(self, error: Exception, grade: Grade = Grade.UNGRADED) -> str:
        reason = f"grading failed: {describe_error(error)}"
        self._first_failure = self._first_failure or reason
        self._warn(f"{reason}; such replies count as {grade}")
        return reason


def check_judge_responded(rows: Iterable[Row]) -> None:
    """Raise `RunError` if every judge request failed. Responses that needed no judge would otherwise hide that.

    `rows` are serialized verdicts or scores.
    """
    judge_rows = [row for row in rows if row["judged"] is not None]
    if judge_rows and not any(row["judged"] for row in judge_rows):
        cause = next((row["reason"] for row in judge_rows if "failed: " in row["reason"]), "no verdict")
        raise RunError(f"none of {len(judge_rows):,} replies could be judged ({cause}); run the same command to resume")


def _get_sources(trajectory: Trajectory) -> RetrievedSources:
    """Without results, `passages` is None only if the task is meant to be answered from memory.

    Otherwise a policy could avoid the support check by not searching.
    """
    task = trajectory.task
    sources = get_retrieved_sources(trajectory)
    is_rubric_chat = task.is_chat and task.is_labelled and not task.gold_ids
    is_from_memory = not sources.passages and task.answerable and (is_rubric_chat or not trajectory.budget)
    return replace(sources, passages=None) if is_from_memory else sources


def _build_uniform_verdict(task: Task, grade: Grade, reason: str) -> Verdict:
    """Assign `grade` to the response, and to the answer and the rubrics if `task` has them."""
    answer_grade = grade if task.answers or not task.answerable else None
    return Verdict(grade, reason, answer_grade, grade if task.rubrics else None)


def _combine_rubric_results(results: list[RubricResult]) -> Verdict | None:
    for met, grade in ((False, Grade.INCORRECT), (None, Grade.UNGRADED)):
        if first_match := next((result for result in results if result["met"] is met), None):
            return Verdict(grade, f"{first_match['rubric']}: {first_match['reason']}")
    return Verdict(Grade.CORRECT, "meets every rubric") if results else None
