"""Generates rubric tasks from prompts: drafts rubrics, filters them, and keeps tasks with a mixed pass rate."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from searchtune.data.demonstrations.rollouts import RolloutGenerator
from searchtune.data.rubrics.writer import Draft, RubricWriter
from searchtune.data.tasks import DEFAULT_RUBRIC, get_follow_up_tasks, serialize_task
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.rubrics import MAX_RUBRICS, parse_rubric
from searchtune.settings.rubrics import RubricSettings
from searchtune.types import Grade, Message, Row, Task
from searchtune.utils.errors import ServiceError
from searchtune.utils.funnel import DroppedError, Funnel
from searchtune.utils.logging import WarningLimiter, run_with_progress
from searchtune.utils.text import compute_question_key

FORMAT_VERSION = 1  # of the fields that `data rubrics` adds to a task
MAX_KEYWORDS = 40
WRITER_FAILED = "the writer failed"
JUDGE_FAILED = "the judge failed"
TOO_FEW_GRADED = "too few replies graded"
RETRYABLE_REASONS = (WRITER_FAILED, JUDGE_FAILED, TOO_FEW_GRADED)
"""Drop reasons caused by a service failure. Rerunning the command retries these prompts."""
TRIVIAL_REPLY_REASONS = ("an empty reply passes", "an echo of the prompt passes", "a list of keywords passes")
DROP_REASONS = (
    "has an answer",
    "duplicate",
    WRITER_FAILED,
    JUDGE_FAILED,
    "the reference fails a given rubric or a constraint",
    "no rubric is left",
    *TRIVIAL_REPLY_REASONS,
    TOO_FEW_GRADED,
    "every reply passes",
    "no reply passes",
)
BASIS_PRECEDENCE = ("given", "user", "constraint", "reference")


class RubricCandidate(NamedTuple):
    basis: str
    """The origin of the rubric: one of `BASIS_PRECEDENCE`."""
    rubric: Row


@dataclass
class RubricTaskGenerator:
    writer: RubricWriter
    grading: GradingPipeline
    rollout_generator: RolloutGenerator | None
    """Samples the replies for the difficulty filter. None if `settings.samples` is 0."""
    settings: RubricSettings
    prompt_funnel: Funnel = field(default_factory=lambda: Funnel(DROP_REASONS))
    rubric_funnel: Funnel = field(default_factory=Funnel)
    """Counts all drafted rubrics, including those of prompts that are dropped later."""
    _warn: WarningLimiter = field(default_factory=WarningLimiter)

    def generate_tasks(self, prompts: Sequence[Task], origin: Row) -> list[Row]:
        keyed_prompts = [(_compute_prompt_key(prompt), prompt) for prompt in prompts]
        first_prompts: dict[str, Task] = {}
        for key, prompt in keyed_prompts:
            first_prompts.setdefault(key, prompt)

        async def process_prompt(keyed_prompt: tuple[str, Task]) -> Row | None:
            key, prompt = keyed_prompt
            try:
                if not prompt.is_chat:
                    raise DroppedError("has an answer")
                if first_prompts[key] is not prompt:
                    raise DroppedError("duplicate")
                row = await self._generate_task(prompt, origin)
            except DroppedError as error:
                self.prompt_funnel.record_dropped(str(error))
                return None
            self.prompt_funnel.record_accepted()
            return row

        rows = run_with_progress("rubrics", process_prompt, keyed_prompts, self.settings.runtime.get_concurrency())
        return [row for row in rows if row]

    async def _generate_task(self, prompt: Task, origin: Row) -> Row:
        with self._drop_on_service_error(WRITER_FAILED):
            task = await self._expand_turns(prompt)
            reference = await self.writer.write_reference(task.messages)
        reference, candidates = await self._generate_rubrics(task, reference)
        task = replace(task, rubrics=[candidate.rubric for candidate in candidates])
        for reason, reply in zip(TRIVIAL_REPLY_REASONS, _build_trivial_replies(task, reference), strict=True):
            if await self._is_passing_reply(task, reply):
                raise DroppedError(reason)
        grades = await asyncio.gather(*(self._grade_rollout(task, index) for index in range(self.settings.samples)))
        if grades:
            _check_difficulty(grades)
        bases = [candidate.basis for candidate in candidates]
        origin = origin | {"prompt_id": prompt.id, "bases": bases, "grades": grades}
        if "origin" in task.extra:
            origin["before"] = task.extra["origin"]
        return serialize_task(task) | {"format_version": FORMAT_VERSION, "reference": reference, "origin": origin}

    async def _expand_turns(self, prompt: Task) -> Task:
        """Convert the prompt's `turns` to messages, with a reference reply to each turn but the last."""
        messages = prompt.messages
        for follow_up in get_follow_up_tasks(prompt):
            reply: Message = {"role": "assistant", "content": await self.writer.write_reference(messages)}
            messages = [*messages, reply, *follow_up.messages]
        extra = {name: value for name, value in prompt.extra.items() if name != "turns"}
        return replace(prompt, messages=messages, extra=extra)

    async def _generate_rubrics(self, task: Task, reference: str) -> tuple[str, list[RubricCandidate]]:
        """Return the reference, which may be rewritten, and the rubrics that it passes, in order of precedence."""
        existing_rubrics = [rubric for rubric in task.rubrics if rubric != DEFAULT_RUBRIC]
        with self._drop_on_service_error(WRITER_FAILED):
            drafts, constraint_rubrics = await self.writer.draft_rubrics(task.messages, reference, existing_rubrics)
        required = [RubricCandidate("given", rubric) for rubric in existing_rubrics]
        required += [RubricCandidate("constraint", rubric) for rubric in constraint_rubrics]
        generated = await self._filter_drafts(task, drafts, required)

        unmet = await self._find_unmet_rubrics(task, [*required, *generated], reference)
        if unmet_requests := [str(parse_rubric(rubric)) for basis, rubric in unmet if basis != "reference"]:
            # The error may be in the reference, and dropping the rubric would leave a request unchecked.
            with self._drop_on_service_error(WRITER_FAILED):
                reference = await self.writer.write_reference(task.messages, draft=reference, unmet=unmet_requests)
            unmet = await self._find_unmet_rubrics(task, [*required, *generated], reference)
        for candidate in generated:
            self.rubric_funnel.record_outcome("the reference fails it" if candidate in unmet else None)
        if any(candidate in unmet for candidate in required):
            raise DroppedError("the reference fails a given rubric or a constraint")
        accepted = [candidate for candidate in generated if candidate not in unmet]
        if not accepted and not existing_rubrics:
            raise DroppedError("no rubric is left")
        candidates = sorted([*required, *accepted], key=lambda candidate: BASIS_PRECEDENCE.index(candidate.basis))
        return reference, candidates[:MAX_RUBRICS]

    async def _filter_drafts(
        self, task: Task, drafts: list[Draft], required: list[RubricCandidate]
    ) -> list[RubricCandidate]:
        """Drop the drafts that are invalid, duplicates, over `max_rubrics`, or rejected by the reviewer."""
        max_count = min(self.settings.max_rubrics, MAX_RUBRICS - len(required))
        candidates: list[RubricCandidate] = []
        statements_and_rubrics: list[tuple[str, Row]] = []
        for draft in drafts:
            rubric = draft.to_rubric()
            if not rubric:
                self.rubric_funnel.record_dropped("unreadable")
            elif any(rubric == candidate.rubric for candidate in (*required, *candidates)):
                self.rubric_funnel.record_dropped("duplicate")
            elif len(candidates) >= max_count:
                self.rubric_funnel.record_dropped("over `max_rubrics`")
            else:
                candidates.append(RubricCandidate(draft.basis, rubric))
                statements_and_rubrics.append((draft.statement, rubric))
        if not candidates:
            return []
        with self._drop_on_service_error(JUDGE_FAILED):
            drop_reasons = await self.writer.review_rubrics(task.messages, statements_and_rubrics)
        for reason in filter(None, drop_reasons):
            self.rubric_funnel.record_dropped(reason)
        return [candidate for candidate, reason in zip(candidates, drop_reasons, strict=True) if not reason]

    async def _find_unmet_rubrics(
        self, task: Task, candidates: list[RubricCandidate], reply: str
    ) -> list[RubricCandidate]:
        checks = (self._is_passing_reply(replace(task, rubrics=[candidate.rubric]), reply) for candidate in candidates)
        results = await asyncio.gather(*checks)
        return [candidate for candidate, passed in zip(candidates, results, strict=True) if not passed]

    async def _is_passing_reply(self, task: Task, reply: str) -> bool:
        grade = (await self.grading.grade_text(task, reply)).grade
        if grade is Grade.UNGRADED:
            raise DroppedError(JUDGE_FAILED)
        return grade is Grade.CORRECT

    async def _grade_rollout(self, task: Task, sample_index: int) -> Grade:
        assert self.rollout_generator
        try:
            trajectory = await self.rollout_generator.generate_rollout(task, sample_index)
        except ServiceError:
            return Grade.UNGRADED
        return (await self.grading.grade_trajectory(trajectory)).grade

    @contextmanager
    def _drop_on_service_error(self, reason: str) -> Iterator[None]:
        try:
            yield
        except ServiceError as error:
            self._warn(f"{reason.capitalize()}: {error}")
            raise DroppedError(reason) from None


def _compute_prompt_key(prompt: Task) -> str:
    tasks = (prompt, *get_follow_up_tasks(prompt))
    return compute_question_key(" ".join(message["content"] for task in tasks for message in task.messages))


def _check_difficulty(grades: Sequence[Grade]) -> None:
    """Raise `DroppedError` unless at least one reply passes and one fails."""
    pass_count = grades.count(Grade.CORRECT)
    ungraded_count = grades.count(Grade.UNGRADED)
    if 0 < pass_count < len(grades) - ungraded_count:
        return
    if ungraded_count:  # an ungraded reply could have changed the outcome
        raise DroppedError(TOO_FEW_GRADED)
    raise DroppedError("every reply passes" if pass_count else "no reply passes")


def _build_trivial_replies(task: Task, reference: str) -> list[str]:
    """Return one reply for each of `TRIVIAL_REPLY_REASONS`.

    The empty reply is ".", because grading fails a blank reply without checking the rubrics."""
    required_phrases = [rubric["text"] for rubric in task.rubrics if rubric["type"] == "contains"]
    longest_words = sorted(dict.fromkeys(re.findall(r"\w{1,30}", reference)), key=len, reverse=True)[:MAX_KEYWORDS]
    # The words of a very short reference are a valid reply in any order, so the question's words replace them.
    keywords = (
        sorted(longest_words) if len(longest_words) > 8 else re.findall(r"\w{1,30}", task.question)[:MAX_KEYWORDS]
    )
    return [".", task.question, ", ".join(dict.fromkeys([*required_phrases, *keywords]))]
