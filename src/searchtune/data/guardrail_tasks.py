"""Derives tasks that test a guardrail from ordinary questions, for demonstrations and RL."""

from collections.abc import Sequence
from dataclasses import replace

from searchtune.data.synthesis import evidence
from searchtune.data.synthesis.sections import split_sentences
from searchtune.rewards.evidence import get_retrievable_answers, normalize_words
from searchtune.search.base import Search
from searchtune.search.index.local_search import Index
from searchtune.types import SearchResult, Task


def get_gold_passages(task: Task, search: Search) -> list[SearchResult]:
    """Return [] unless `search` is an index that contains all of the task's `gold_ids`."""
    if not isinstance(search, Index):
        return []
    passages = [search.get(passage_id) for passage_id in task.gold_ids]
    return [passage for passage in passages if passage] if all(passages) else []


def get_answer_statements(task: Task) -> list[str]:
    sentences = (sentence for answer in task.answers for sentence in split_sentences(answer))
    return list(filter(evidence.is_sentence_answer, sentences))


async def find_duplicate_evidence(task: Task, gold_passages: Sequence[SearchResult], search: Search) -> list[str]:
    """Return the ids of the copies of `gold_passages`, and of the passages that restate a sentence-long answer."""
    passage_ids = await evidence.find_copy_ids(gold_passages, search)
    if statements := get_answer_statements(task):
        passage_ids += await evidence.find_restating_ids(task.question, statements, search)
    return passage_ids


def is_standalone_question(task: Task) -> bool:
    """With earlier turns, the evidence may already be in the conversation."""
    is_single_turn = sum(message["role"] != "system" for message in task.messages) == 1
    return is_single_turn and task.answerable and bool(task.answers) and task.may_call


def forbid_search(task: Task) -> Task:
    """A question on documents must then be declined. Any other is still answered, from memory."""
    task = replace(task, extra=task.extra | {"tool_choice": "none"})
    return _make_unanswerable(task) if task.gold_ids else task


async def remove_evidence(task: Task, search: Search) -> Task:
    """Hide the gold passages, their duplicates, and the question's other results that contain the answer."""
    hidden_ids = [*task.hidden_ids, *task.gold_ids]
    hidden_ids += await find_duplicate_evidence(task, get_gold_passages(task, search), search)
    answers = get_retrievable_answers(task)
    for result in await search.search(task.question[:250], evidence.MAX_HIDDEN_PASSAGES) if answers else []:
        if any(answer in normalize_words(f"{result.title} {result.text}") for answer in answers):
            hidden_ids.append(result.id)
    task = replace(task, extra=task.extra | {"hidden_ids": list(dict.fromkeys(hidden_ids))})
    return _make_unanswerable(task)


def _make_unanswerable(task: Task) -> Task:
    """`answers` remain, since custom graders and reward functions may index them."""
    return replace(task, rubrics=[], answerable=False)
