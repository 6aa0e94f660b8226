"""A teacher that needs no model: a scripted policy retrieves the gold passages and replies only with retrieved text."""

import json
import re
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from searchtune.agent.loop import LAST_TURN_NOTICE, Agent
from searchtune.agent.tools.search import SearchTool
from searchtune.data.demonstrations import prose_replies
from searchtune.data.demonstrations.rollouts import OutageInjectingSearch, schedule_outage
from searchtune.data.demonstrations.scenarios import Scenario, check_sentences_supported
from searchtune.data.guardrail_tasks import get_gold_passages
from searchtune.data.synthesis.drafts import strip_title_qualifier
from searchtune.data.synthesis.evidence import is_sentence_answer
from searchtune.data.synthesis.format_requests import strip_format_request
from searchtune.data.tasks import parse_text_list
from searchtune.rewards.graders.citations import CITATION_MARKER, extract_shown_passages
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.fuzzy_match import ProseGrader
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.turns import get_generated_turns, get_result_ids
from searchtune.search.index.local_search import Index
from searchtune.settings.agent import AgentSettings
from searchtune.settings.demos import DemoSettings
from searchtune.types import (
    Grade,
    Message,
    Row,
    SearchResult,
    TokenSequence,
    ToolCall,
    ToolSchema,
    Trajectory,
    Turn,
    Usage,
)
from searchtune.utils.funnel import DroppedError
from searchtune.utils.text import contains_phrase, is_yes_or_no

NEEDS_MODEL = "needs a teacher model"
MAX_REFUSAL_SEARCHES = 2
ABSTENTION = "I don't know"
_SENTENCE_END = re.compile(r"(?<=[a-z)\d]{2}[.!?])\s+(?=[A-Z])|(?<=\u3002)")
_EVIDENCE_KEYS = ("fact", "finding", "evidence", "reason")


class ScriptedTeacher:
    name = "script"

    def __init__(self, index: Index, settings: DemoSettings) -> None:
        writes_prose = settings.style == "prose"
        self._index = index
        self._settings = settings.agent
        self._retries_misses = settings.spare_searches > 0
        self._tools = [SearchTool(OutageInjectingSearch(index), settings.agent)]
        self._grading = GradingPipeline(ProseGrader() if writes_prose else ExactGrader())
        self._writes_prose = writes_prose

    async def demonstrate_scenario(self, scenario: Scenario) -> Trajectory:
        task = scenario.task
        # A key point has `keywords`, by which it is graded without a judge.
        rubric_types = {rubric["type"] for rubric in task.rubrics if "keywords" not in rubric}
        if task.is_chat or rubric_types & {"judge", "language"}:
            raise DroppedError(NEEDS_MODEL)
        gold_passages = get_gold_passages(task, self._index)
        if not gold_passages and task.answerable:
            raise DroppedError("gold passages not in the index" if "gold_ids" in task.extra else "no gold_ids")
        policy = ScriptedPolicy(scenario, gold_passages, self._settings, self._retries_misses)
        if self._writes_prose:
            policy = ProsePolicy(scenario, gold_passages, self._settings, self._retries_misses, index=self._index)
        with schedule_outage(scenario.inject_outage):
            trajectory = await Agent(policy, self._tools, self._settings).run(task, Random(0), scenario.budget)
        if not trajectory.response:
            reason = "gold passages not retrieved" if policy.list_missing_passages() else "answer not in the results"
            raise DroppedError(reason)
        verdict = await self._grading.grade_trajectory(replace(trajectory, failures=0))
        if verdict.grade is not Grade.CORRECT:
            raise DroppedError(NEEDS_MODEL, detail=verdict.reason, response=trajectory.response)
        if self._writes_prose:
            check_sentences_supported(verdict, trajectory)
        return trajectory

    async def translate_question(self, question: str, language: str) -> str:
        raise DroppedError(NEEDS_MODEL)


@dataclass
class ScriptedPolicy:
    """A policy that queries a gold passage's title only once it is in the context, so that a student can imitate it."""

    scenario: Scenario
    gold_passages: list[SearchResult]
    settings: AgentSettings
    retries_misses: bool
    """Whether an unanswerable task gets another search after one that retrieved no gold passage."""
    tokens: TokenSequence = field(default_factory=TokenSequence)
    usage: list[Usage | None] = field(default_factory=list)
    _context_text: str = ""
    _retrieved_ids: list[str] = field(default_factory=list)
    _past_queries: list[str] = field(default_factory=list)
    _messages: list[Message] = field(default_factory=list)

    def start_conversation(self, tools: list[ToolSchema], rng: Random, may_call: bool = True) -> "ScriptedPolicy":
        return self

    def list_missing_passages(self) -> list[SearchResult]:
        if self.scenario.expected_searches == 0:
            return []
        return [passage for passage in self.gold_passages if passage.id not in self._retrieved_ids]

    async def generate_turn(self, messages: list[Message]) -> Turn:
        task = self.scenario.task
        last_message = messages[-1]
        self._context_text += "".join(f"{message['content']}\n" for message in messages if message["role"] != "system")
        self._retrieved_ids += get_result_ids(messages)
        self._messages += messages
        if _is_search_error(last_message):
            self._past_queries.pop()  # retry it
        query = next((query for query in self._list_queries() if query not in self._past_queries), None)
        can_search = self.scenario.budget and not last_message["content"].endswith(LAST_TURN_NOTICE)
        is_miss = last_message["role"] == "tool" and set(task.gold_ids).isdisjoint(last_message["result_ids"])
        if is_miss and not (task.answerable or self.retries_misses):
            return Turn(self._write_refusal())
        if task.answerable and (reply := self._write_answer(is_last_turn=not (query and can_search))) is not None:
            return Turn(reply)
        if not (query and can_search):
            return Turn("" if task.answerable else self._write_refusal())
        self._past_queries.append(query)
        return Turn(calls=[ToolCall(self.settings.tool_name, {"query": query})])

    def _write_answer(self, is_last_turn: bool) -> str | None:
        """Return the reply, "" to give up, or None to keep searching."""
        if self.list_missing_passages():
            return None
        answers = self.scenario.task.answers
        shown_answers = [
            answer for answer in answers if is_yes_or_no(answer) or contains_phrase(self._context_text, answer)
        ]
        return self._format_reply(shown_answers[0]) if shown_answers else ""

    def _write_refusal(self) -> str:
        return self._format_reply(ABSTENTION)

    def _list_queries(self) -> list[str]:
        """Return the titles of missing passages, in their order and spelling in the context, and then the question."""
        matches = filter(
            None, (_find_title(passage.title, self._context_text) for passage in self.list_missing_passages())
        )
        titles = [match[0] for match in sorted(matches, key=lambda match: match.start())]
        return [query[: self.settings.query_chars] for query in (*titles, self._get_question())]

    def _get_question(self) -> str:
        """Return the question without its format request, which is a last paragraph or a follow-up turn."""
        task = self.scenario.task
        if self.scenario.name == "follow_up":
            user_texts = [message["content"] for message in task.messages if message["role"] == "user"]
            return str(user_texts[-2])
        if "format" in task.extra:
            return strip_format_request(task.question)
        return task.question

    def _format_reply(self, answer: str) -> str:
        task = self.scenario.task
        passages = [passage for passage in self.gold_passages if task.answerable and passage.id in self._retrieved_ids]
        passages.sort(key=lambda passage: self._retrieved_ids.index(passage.id))
        ranks = []
        if "{rank}" in self.settings.result_template:
            ranks = [self._retrieved_ids.index(passage.id) + 1 for passage in passages]
        formatter = _ReplyFormatter(self._get_question(), answer, passages, ranks, self._context_text)
        return formatter.format_reply(task.rubrics)


@dataclass(kw_only=True)
class ProsePolicy(ScriptedPolicy):
    """Searches for the question, and replies in cited sentences as soon as the results support the answer."""

    index: Index

    def _write_answer(self, is_last_turn: bool) -> str | None:
        task = self.scenario.task
        sentences = self._list_shown_sentences()
        gold_ids = {passage.id for passage in self.gold_passages}
        for answer in task.answers:
            reply = ""
            if is_sentence_answer(answer):
                allow_gaps = is_last_turn or not self.list_missing_passages()
                reply = prose_replies.write_answer(answer, sentences, gold_ids, task.rubrics, allow_gaps)
            elif not self.list_missing_passages():
                gold_sentences = [sentence for sentence in sentences if sentence.passage_id in gold_ids]
                reply = prose_replies.write_short_answer(answer, self._get_question(), gold_sentences, task.rubrics)
            if reply:
                return reply
        return "" if self.scenario.expected_searches == 0 else None

    def _write_refusal(self) -> str:
        if not self._past_queries:
            return prose_replies.NO_SEARCH_REFUSAL
        return prose_replies.write_refusal(self._get_question(), self._list_shown_sentences())

    def _list_queries(self) -> list[str]:
        """The first queries do not depend on the gold passages, so they do not reveal whether there is an answer."""
        task = self.scenario.task
        origin = task.extra.get("origin")  # `data label` saves its searches there
        saved_queries = task.extra.get("queries") or (origin.get("queries") if isinstance(origin, dict) else None)
        queries = [self._get_question(), *parse_text_list(saved_queries, "queries")]
        queries = [" ".join(query.split())[: self.settings.query_chars] for query in queries]
        return [*queries, *super()._list_queries()] if task.answerable else queries[:MAX_REFUSAL_SEARCHES]

    def _list_shown_sentences(self) -> list[prose_replies.ShownSentence]:
        """Only this turn's results count, unless the turn needs no search. A repeated result keeps its first rank."""
        if self.scenario.name == "given":
            shown = [(passage, passage.text, None) for passage in self.gold_passages]
            return [sentence for arguments in shown for sentence in prose_replies.list_shown_sentences(*arguments)]
        is_numbered = "{rank}" in self.settings.result_template
        turn_ids = set(
            get_result_ids(self._messages if self.scenario.name == "follow_up" else get_generated_turns(self._messages))
        )
        shown_texts = extract_shown_passages(self._messages)
        sentences = []
        for passage_id in dict.fromkeys(self._retrieved_ids):
            result_index = self._retrieved_ids.index(passage_id)
            if passage_id in turn_ids and (passage := self.index.get(passage_id)):
                rank = result_index + 1 if is_numbered else None
                sentences += prose_replies.list_shown_sentences(passage, shown_texts[result_index], rank)
        return sentences


@dataclass(frozen=True)
class _ReplyFormatter:
    """Renders an answer and its evidence in the formats that typed rubrics require."""

    question: str
    answer: str
    passages: list[SearchResult]
    """The gold passages, in retrieval order."""
    ranks: list[int]
    """The citation number of each passage. Empty if results are not numbered."""
    context_text: str

    def format_reply(self, rubrics: list[Row]) -> str:
        """A section that cannot be filled from the passages is omitted, so the reply then fails grading."""
        sections = [self._format_section(rubric) for rubric in rubrics if rubric.get("max") != 0]
        return "\n\n".join([*filter(None, sections), f"Answer: {self.answer}"])

    def _format_section(self, rubric: Row) -> str:
        match rubric["type"]:
            case "list":
                sentences = self._select_evidence().values()
                if rubric.get("numbered"):
                    return "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(sentences, 1))
                return "\n".join(f"- {sentence}" for sentence in sentences)
            case "length" if rubric.get("min"):
                return " ".join(self._select_evidence().values())
            case "table":
                return self._format_table(rubric.get("columns") or ["Fact", "Source"])
            case "json":
                fields = self._build_fields()
                keys = [key for key in rubric.get("keys") or ["answer"] if fields.get(key.lower())]
                return json.dumps({key: fields[key.lower()] for key in keys}, ensure_ascii=False)
            case "citations" if self.ranks:
                return "Sources: " + " ".join(f"[{rank}]" for rank in self.ranks)
        return ""

    def _format_table(self, columns: list[str]) -> str:
        rows = [self._build_fields()]
        if any(column.lower() in _EVIDENCE_KEYS for column in columns):
            rows = [
                dict.fromkeys(_EVIDENCE_KEYS, sentence) | {"step": str(step), "source": passage.title}
                for step, (passage, sentence) in enumerate(self._select_evidence().items(), 1)
            ]
        cells: list[list[Any]] = [[row.get(column.lower()) for column in columns] for row in rows]
        if not cells or not all(cell and isinstance(cell, str) for row in cells for cell in row):
            return ""
        return "\n".join(map(_format_table_row, (columns, ["---"] * len(columns), *cells)))

    def _build_fields(self) -> dict[str, Any]:
        """Return the values available for JSON keys and table columns, by lowercase name."""
        titles = list(dict.fromkeys(passage.title for passage in self.passages if passage.title))
        fields = {"question": self.question, "answer": self.answer, "source": "; ".join(titles), "sources": titles}
        return fields | dict.fromkeys(_EVIDENCE_KEYS, " ".join(self._select_evidence().values()))

    def _select_evidence(self) -> dict[SearchResult, str]:
        """Map each passage to a sentence in the context that mentions the answer or another passage's title.

        Returns {} if any passage has no such sentence."""
        evidence = {}
        for passage in self.passages:
            names = [self.answer, *(other.title for other in self.passages if other.title and other is not passage)]
            sentences = (" ".join(sentence.split()) for sentence in _SENTENCE_END.split(passage.text))
            candidates = [
                text for text in sentences if text and text in self.context_text and not CITATION_MARKER.search(text)
            ]
            sentence = next((text for name in names for text in candidates if contains_phrase(text, name)), None)
            if not sentence:
                return {}
            evidence[passage] = sentence
        return evidence


def _is_search_error(message: Message) -> bool:
    return bool(message["role"] == "tool" and not message["result_ids"] and message["content"].startswith("Error"))


def _find_title(title: str, text: str) -> re.Match[str] | None:
    """Search `text` for `title`, and then for its forms without a disambiguating suffix."""
    for variant in dict.fromkeys((title, strip_title_qualifier(title), strip_title_qualifier(title).partition(",")[0])):
        pattern = r"\W{1,3}".join(re.findall(r"\w+", variant)) + (r"\)?" if variant.endswith(")") else "")
        if pattern and (match := re.search(rf"(?<!\w){pattern}(?!\w)", text, re.IGNORECASE)):
            return match
    return None


def _format_table_row(cells: list[str]) -> str:
    escaped_cells = (" ".join(cell.replace("|", r"\|").split()) for cell in cells)
    return f"| {' | '.join(escaped_cells)} |"
