"""Selects the questions from which RL derives its guardrail tasks."""

from collections.abc import Sequence

from searchtune.data.guardrail_tasks import forbid_search, get_gold_passages, is_standalone_question, remove_evidence
from searchtune.search.base import Search
from searchtune.settings.training import RlSettings
from searchtune.training.rl.task_sampler import GuardrailPool
from searchtune.types import Task
from searchtune.utils.concurrency import run_coroutine
from searchtune.utils.logging import logger


def build_guardrail_pools(tasks: Sequence[Task], search: Search, settings: RlSettings) -> dict[str, GuardrailPool]:
    """Evidence is hidden only in an index: in another backend, the `gold_ids` may match no result."""
    questions = list(filter(is_standalone_question, tasks)) if settings.agent.budget else []
    pools = {}
    if settings.no_search_share and not settings.agent.search_first:
        pools["no_search"] = GuardrailPool(questions, forbid_search)
    if settings.unanswerable_share:
        indexed_questions = [task for task in questions if get_gold_passages(task, search)]
        pools["unanswerable"] = GuardrailPool(
            indexed_questions, lambda task: run_coroutine(remove_evidence(task, search))
        )
        if not indexed_questions and all(task.answerable for task in tasks):
            logger.info("RL gets no unanswerable tasks, which need an index and questions with its `gold_ids`")
    return {name: pool for name, pool in pools.items() if pool.questions}
