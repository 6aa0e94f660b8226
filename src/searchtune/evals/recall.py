"""Retrieval recall@k: how often one search for a task's question returns its gold passages or its answer."""

from collections.abc import Sequence

from searchtune.rewards.evidence import get_gold_ids, get_retrievable_answers, normalize_words
from searchtune.rewards.graders.content_terms import extract_content_terms, guess_language
from searchtune.rewards.graders.key_terms import is_sentence
from searchtune.search.base import Search
from searchtune.search.excerpt import select_excerpts
from searchtune.settings.agent import ResultSettings
from searchtune.types import Row, SearchResult, Task
from searchtune.utils.logging import run_with_progress
from searchtune.utils.stats import compute_bounded_interval, compute_mean

CUTOFFS = (1, 2, 5, 10, 20, 50, 100)
METRIC_NAMES = ("gold", "all_gold", "answer", "answer_shown", "key_terms", "key_terms_shown")
SEARCH_CONCURRENCY = 8
MAX_MISSES = 20


def extract_key_terms(task: Task) -> set[str]:
    """Return the terms that the answer adds to the question, if every answer is too long to match literally."""
    if not task.answers or not all(map(is_sentence, task.answers)):
        return set()
    language = guess_language(task.answers[0])
    return set(extract_content_terms(task.answers[0], language)) - set(extract_content_terms(task.question, language))


def compute_recall(tasks: Sequence[Task], search: Search, settings: ResultSettings) -> Row:
    results = settings.results
    cutoffs = sorted({results, *(cutoff for cutoff in CUTOFFS if cutoff < results)})
    scorable_tasks = [
        task
        for task in tasks
        if task.answerable and (get_gold_ids(task) or get_retrievable_answers(task) or extract_key_terms(task))
    ]

    async def score_task(task: Task) -> dict[str, list[float]]:
        hits = await search.search(task.question, results + len(task.hidden_ids))
        visible_hits = [hit for hit in hits if hit.id not in task.hidden_ids][:results]
        return _score_results(task, visible_hits, cutoffs, settings)

    scores = run_with_progress("search", score_task, scorable_tasks, SEARCH_CONCURRENCY)
    metrics = {}
    for name in METRIC_NAMES:
        if rows := [task_scores[name] for task_scores in scores if name in task_scores]:
            columns = dict(zip(map(str, cutoffs), zip(*rows, strict=True), strict=True))
            metrics[name] = {
                "tasks": len(rows),
                "at": {cutoff: compute_mean(column) for cutoff, column in columns.items()},
                "intervals": {
                    cutoff: list(compute_bounded_interval(column, 0, 1)) for cutoff, column in columns.items()
                },
            }
    missed_tasks = [task for task, task_scores in zip(scorable_tasks, scores, strict=True) if _is_miss(task_scores)]
    return {
        "search": search.name,
        "tasks": len(tasks),
        "left_out": len(tasks) - len(scorable_tasks),
        "measures": metrics,
        "missed": len(missed_tasks),
        "misses": [{"id": task.id, "question": task.question} for task in missed_tasks[:MAX_MISSES]],
    }


def _is_miss(scores: dict[str, list[float]]) -> bool:
    """Almost any passage has a few key terms, so they count only without `gold_ids`, and only if most are found."""
    if literal_rows := [scores[name] for name in ("gold", "answer") if name in scores]:
        return not any(row[-1] for row in literal_rows)
    return scores["key_terms"][-1] < 0.5


def _score_results(
    task: Task, hits: list[SearchResult], cutoffs: Sequence[int], settings: ResultSettings
) -> dict[str, list[float]]:
    scores = {}
    if gold := get_gold_ids(task):
        scores["gold"] = [len(gold & {hit.id for hit in hits[:cutoff]}) / len(gold) for cutoff in cutoffs]
        scores["all_gold"] = [float(fraction == 1) for fraction in scores["gold"]]
    answers, key_terms = get_retrievable_answers(task), extract_key_terms(task)
    if not (answers or key_terms):
        return scores
    for suffix, passages in (("", hits), ("_shown", select_excerpts(hits, task.question, settings))):
        texts = [f"{passage.title}\n{passage.text}" for passage in passages]
        if answers:
            matches = [any(answer in words for answer in answers) for words in map(normalize_words, texts)]
            scores[f"answer{suffix}"] = [float(any(matches[:cutoff])) for cutoff in cutoffs]
        else:
            found_terms = [key_terms.intersection(extract_content_terms(text)) for text in texts]
            scores[f"key_terms{suffix}"] = [
                len(set[str]().union(*found_terms[:cutoff])) / len(key_terms) for cutoff in cutoffs
            ]
    return scores
