"""One attempt at a question: write a draft, check it, run the solvers, and build the task row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from searchtune.agent.loop import Agent
from searchtune.data.synthesis import checks
from searchtune.data.synthesis.drafts import Kind, QuestionDraft, QuestionSeed, QuestionWriter
from searchtune.data.synthesis.fact_extraction import parse_passage_facts
from searchtune.data.synthesis.review import DraftReviewer
from searchtune.data.synthesis.sections import split_sentences
from searchtune.rewards.graders.fuzzy_match import grade_prose
from searchtune.search.base import Search
from searchtune.settings.agent import AgentSettings
from searchtune.types import Grade, Row, Task
from searchtune.utils.errors import ServiceError
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.funnel import DroppedError
from searchtune.utils.seeds import create_rng
from searchtune.utils.text import contains_phrase

FORMAT_VERSION = 1
SINGLE_SOLVER_RUNS = 3


@dataclass(frozen=True)
class QuestionGenerator:
    writers: Mapping[Kind, QuestionWriter]
    search: Search
    agent_settings: AgentSettings
    needs_evidence: bool
    """Whether to find each question's evidence, which is needed to make it unanswerable."""
    solvers: Sequence[tuple[str, Agent]] = ()
    """Agents that must solve each entity chain."""
    reviewer: DraftReviewer | None = None
    """Checks the other kinds."""
    how_to_rubrics: bool = False
    """Whether a how-to task has a judge rubric per sentence of its reference answer, instead of `answers`."""

    async def generate_question(self, kind: Kind, seed: QuestionSeed) -> Row:
        """Return the task as `row`, its `entities`, and the `evidence` ids to hide to make it unanswerable."""
        draft = await self.writers[kind].write_draft(kind, seed)
        try:
            await self._verify_draft(kind, draft)
        except DroppedError as error:
            error.details |= draft.to_row()
            raise
        links = draft.chain if draft.answer else draft.chain[::-1]
        sources = list(dict.fromkeys(link.source.id for link in links))
        solvers = [solver.name for solver in self.reviewer.solvers] if self.reviewer and not draft.rubrics else []
        if kind is Kind.MULTI_HOP:
            solvers = [name for name, _ in self.solvers]
        origin = {"writer": self.writers[kind].name, "solvers": solvers, "search": self.search.name, "seed": seed.query}
        row = {
            "id": f"synth-{compute_fingerprint(draft.question)}",
            "question": draft.question.strip(),
            **self._build_grading_fields(kind, draft),
            "kind": kind.value,
            "hops": len(sources),
            "gold_ids": [*sources, *(passage.id for passage in draft.intermediate_passages)],
            **({"queries": draft.queries} if draft.queries else {}),
            "chain": [link.to_row() for link in draft.chain],
            "origin": origin | ({"seed_id": seed.passage.id} if seed.passage else {}),
            "format_version": FORMAT_VERSION,
        }
        needs_evidence = self.needs_evidence and "answers" in row
        subjects = [parsed.name for link in draft.chain if (parsed := parse_passage_facts(link.source)).entity_type]
        return {
            "row": row,
            "entities": [draft.subject, *subjects, *(name for link in draft.chain for name in link.names)],
            "evidence": await checks.find_evidence_ids(draft, self.search) if needs_evidence else [],
        }

    def _build_grading_fields(self, kind: Kind, draft: QuestionDraft) -> Row:
        if kind is Kind.UNCOVERED:
            return {"answerable": False}
        if draft.rubrics:
            return {"rubrics": draft.rubrics}
        if draft.answer is None:
            return {"answers": _get_gold_answers(draft)}
        if kind is Kind.HOW_TO and self.how_to_rubrics:
            points = split_sentences(draft.answer)
            return {"rubrics": [{"type": "judge", "text": f"The response conveys this: {point}"} for point in points]}
        return {"answers": [draft.answer]}

    async def _verify_draft(self, kind: Kind, draft: QuestionDraft) -> None:
        """The rule-based checks come first, because they cost no requests."""
        if kind is Kind.UNCOVERED:
            assert self.reviewer
            checks.check_question(draft)
            await self.reviewer.check_uncovered(draft.question, draft.queries)
        elif draft.answer is not None:
            await self._verify_reference_draft(kind, draft, draft.answer)
        elif draft.rubrics:
            for point in draft.chain:
                checks.check_support(point)
            checks.check_question(draft)
            await checks.check_findable(draft, self.search, self.agent_settings)
        else:
            await self._verify_entity_draft(kind, draft)

    async def _verify_reference_draft(self, kind: Kind, draft: QuestionDraft, answer: str) -> None:
        checks.check_question(draft)
        checks.check_reference_answer(kind, draft)
        if not self.reviewer:
            await checks.check_quotes_shown(draft, self.search, self.agent_settings)
            return
        await self.reviewer.check_answer(draft, answer)
        if kind is Kind.MULTI_PASSAGE:
            await self.reviewer.check_needs_each_source(draft)

    async def _verify_entity_draft(self, kind: Kind, draft: QuestionDraft) -> None:
        checks.check_chain(draft.chain)
        checks.check_entities_unnamed(draft)
        checks.check_question(draft)
        if kind is Kind.MULTI_HOP:
            await checks.check_needs_hops(draft, self.search, self.agent_settings)
        if not self.reviewer:
            await checks.check_findable(draft, self.search, self.agent_settings)
        elif kind is Kind.MULTI_HOP:
            await self._run_solvers(draft)
        else:
            await self.reviewer.check_answer(draft, draft.chain[0].entity)

    async def _run_solvers(self, draft: QuestionDraft) -> None:
        """A solver sees only the question. Solvers run sequentially, so the first failure saves the others' cost."""
        task = Task("draft", [{"role": "user", "content": draft.question}])
        for solver_index, (name, solver) in enumerate(self.solvers):
            trajectory = await solver.run(task, create_rng("solver", solver_index, draft.question))
            grade = grade_prose(draft.question, _get_gold_answers(draft), trajectory.response).grade
            if grade is Grade.CORRECT:
                continue
            if trajectory.failures:
                raise ServiceError(f"the solver {name}, or its search, failed")
            has_other_answer = trajectory.response and grade is Grade.INCORRECT
            reason = "a solver reached another answer" if has_other_answer else "a solver found no answer"
            raise DroppedError(reason, detail=trajectory.response)


def _get_gold_answers(draft: QuestionDraft) -> list[str]:
    """Aliases are unverified, so accept one only if the source has it and it contains, or is part of, the name."""
    answer = draft.chain[0]
    name = answer.names[0]
    source_text = checks.format_passage(answer.source)
    aliases = [alias for alias in answer.names if contains_phrase(alias, name) or contains_phrase(name, alias)]
    return list(dict.fromkeys([*(alias for alias in aliases if contains_phrase(source_text, alias)), name]))
