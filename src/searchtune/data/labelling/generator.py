"""Labels questions: research, a drafted label, its verification, and one rewrite if a part is rejected."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from searchtune.data.labelling.questions import compute_conversation_key
from searchtune.data.labelling.research import MIN_QUERIES_FOR_ABSENCE, Findings, Researcher
from searchtune.data.labelling.verification import UNSUPPORTED_ANSWER, LabelVerifier, Verification
from searchtune.data.labelling.writer import Label, write_label
from searchtune.data.tasks import serialize_task
from searchtune.models.client import Client
from searchtune.settings.labelling import LabelSettings
from searchtune.types import Row, Task
from searchtune.utils.errors import ServiceError
from searchtune.utils.funnel import DroppedError, Funnel
from searchtune.utils.logging import WarningLimiter, run_with_progress

FORMAT_VERSION = 1  # of the fields that `data label` adds to a task
MAX_QUESTION_CHARS = 20_000
DUPLICATE = "duplicate"
TOO_LONG = f"over {MAX_QUESTION_CHARS:,} characters"
REQUEST_FAILED = "a request failed"
RETRYABLE_REASONS = (REQUEST_FAILED,)
TOO_FEW_SEARCHES = "unanswerable, but after too few searches"
NO_VERIFIED_POINT = "no key point is verified"
_DROP_REASONS_BY_OUTCOME = {"no_question": "asks nothing of the documents", "unclear": "unclear"}
_REPLACED_FIELDS = ("gold_ids", "evidence", "reference", "turns")


@dataclass
class QuestionLabeller:
    researcher: Researcher
    writer: Client
    verifier: LabelVerifier
    settings: LabelSettings
    question_funnel: Funnel = field(default_factory=Funnel)
    point_funnel: Funnel = field(default_factory=Funnel)
    """Counts the points of each question's last draft, including questions that are dropped."""
    _warn: WarningLimiter = field(default_factory=WarningLimiter)

    def label_questions(self, questions: Sequence[Task], origin: Row) -> tuple[list[Row], list[Row]]:
        """Return the labelled tasks and the dropped questions. Each of `questions` is in one list, in input order."""
        keyed_questions = [(compute_conversation_key(question.messages), question) for question in questions]
        first_questions = dict(reversed(keyed_questions))

        async def process_question(keyed_question: tuple[str, Task]) -> tuple[Row, str | None]:
            key, question = keyed_question
            details: Row = {}
            try:
                if first_questions[key] is not question:
                    details["duplicate_of"] = first_questions[key].id
                    raise DroppedError(DUPLICATE)
                return await self._label_question(question, origin, details), None
            except DroppedError as error:
                reason = str(error)
            except ServiceError as error:
                self._warn(f"A request failed: {error}")
                reason = REQUEST_FAILED
                details["error"] = str(error)
            return {"id": question.id, "messages": question.messages, "reason": reason} | details, reason

        concurrency = self.settings.runtime.get_concurrency()
        results = run_with_progress("label", process_question, keyed_questions, concurrency)
        for _, reason in results:
            self.question_funnel.record_outcome(reason)
        return [row for row, reason in results if not reason], [row for row, reason in results if reason]

    async def _label_question(self, question: Task, origin: Row, details: Row) -> Row:
        """Records its decisions in `details`, which also explains a `DroppedError`."""
        if len(question.question) > MAX_QUESTION_CHARS:
            raise DroppedError(TOO_LONG)
        findings = await self.researcher.research_task(question)
        details["queries"] = findings.queries
        label, verification = await self._write_verified_label(question, findings, details)
        details["explanation"] = label.reason
        if reason := _DROP_REASONS_BY_OUTCOME.get(label.outcome):
            raise DroppedError(reason)

        extra = {name: value for name, value in question.extra.items() if name not in _REPLACED_FIELDS}
        if verification:
            self._accept_points(verification, details)
            answer = label.answer.strip()
            rubrics = [point.to_rubric(question.question, answer) for point in verification.points]
            extra["gold_ids"] = list(dict.fromkeys(passage.id for _, passage in verification.points))
            extra["evidence"] = [{"id": passage.id, "quote": point.quote} for point, passage in verification.points]
            task = Task(question.id, question.messages, [answer], extra, rubrics)
        elif len(findings.queries) >= min(MIN_QUERIES_FOR_ABSENCE, self.settings.budget):
            task = Task(question.id, question.messages, extra=extra, answerable=False)
        else:
            raise DroppedError(TOO_FEW_SEARCHES)
        input_fields = {"given_answers": question.answers, "before": question.extra.get("origin")}
        origin = origin | details | {name: value for name, value in input_fields.items() if value}
        return serialize_task(task) | {"format_version": FORMAT_VERSION, "origin": origin}

    async def _write_verified_label(
        self, question: Task, findings: Findings, details: Row
    ) -> tuple[Label, Verification | None]:
        """The verification is None unless the label's outcome is `answerable`."""

        async def write_and_verify(
            draft: Label | None = None, rejected: Sequence[Row] = ()
        ) -> tuple[Label, Verification | None]:
            max_points = self.settings.max_points
            label = await write_label(self.writer, question.messages, findings, max_points, draft, rejected)
            if label.outcome != "answerable":
                return label, None
            return label, await self.verifier.verify_label(question, label, findings.relevant_passages)

        label, verification = await write_and_verify()
        if not (verification and verification.rejections):
            return label, verification
        details["rewritten_after"] = verification.rejections
        return await write_and_verify(label, verification.rejections)

    def _accept_points(self, verification: Verification, details: Row) -> None:
        """Count the points, and raise `DroppedError` unless one is verified and the answer is supported."""
        self.point_funnel.record_accepted(len(verification.points))
        for rejection in verification.rejected_points:
            self.point_funnel.record_dropped(rejection["reason"])
        if verification.rejections:
            details["rejected"] = verification.rejections
        if not verification.points:
            raise DroppedError(NO_VERIFIED_POINT)
        if verification.rejected_sentences:
            raise DroppedError(UNSUPPORTED_ANSWER)
