"""Building the grading pipeline from its settings, and checking that it can reward the training tasks."""

from collections.abc import Sequence
from pathlib import Path

import regex

from searchtune.models.client import Services
from searchtune.rewards.graders.exact_match import ExactGrader, Grader
from searchtune.rewards.graders.fuzzy_match import ProseGrader
from searchtune.rewards.graders.grading import CustomGrader, GradingPipeline
from searchtune.rewards.graders.judge import Judge
from searchtune.rewards.support.claims import SupportScorer
from searchtune.rewards.support.judge import JudgeSupportScorer
from searchtune.rewards.support.lexical import LexicalSupportScorer
from searchtune.settings.grading import GradingSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.training import RlSettings
from searchtune.training.rl.distillation import get_reward_weight
from searchtune.types import Task
from searchtune.utils.errors import InputError

_BUILT_IN_GRADERS: dict[str, Grader] = {"exact": ExactGrader(), "prose": ProseGrader()}
LONG_ANSWER_WORDS = 6  # 3% of public multi-hop answers are this long
# Scripts without spaces are split into segments of about one word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(rf"[{_UNSPACED}]{{1,3}}|\p{{Thai}}{{1,6}}|[^\s{_UNSPACED}\p{{Thai}}]+")


def build_grading_pipeline(
    settings: GradingSettings,
    ledger_directory: Path,
    training: bool,
    runtime: RuntimeSettings | None = None,
    grader: Grader | None = None,
) -> GradingPipeline:
    """Validate `settings` and build the pipeline, without sending requests, loading models or writing files.

    `ledger_directory` is the default location of the response cache and the spending ledger. `runtime` configures a
    local judge. `grader` overrides `settings.grader`.
    """
    services = Services(settings, ledger_directory, runtime)
    judge = Judge(services.client(settings.judge)) if settings.judge else None
    if not grader and settings.grader:
        if settings.grader not in _BUILT_IN_GRADERS and ":" not in settings.grader:
            raise InputError(f"`grader` must be exact, prose, module:object or file.py:object, not {settings.grader!r}")
        grader = _BUILT_IN_GRADERS.get(settings.grader) or CustomGrader.load(settings.grader)
    answer_grader = grader or judge or _BUILT_IN_GRADERS["exact" if training else "prose"]
    support_scorer = _build_support_scorer(settings, judge)
    return GradingPipeline(answer_grader, judge, settings.check_citations, services.ledger, support_scorer)


def _build_support_scorer(settings: GradingSettings, judge: Judge | None) -> SupportScorer | None:
    if settings.support == "off":
        return None
    if settings.support == "judge" and not judge:
        raise InputError("`support` is judge, so `judge` must name a model, such as openai:NAME")
    return JudgeSupportScorer(judge.client) if judge and settings.support != "lexical" else LexicalSupportScorer()


def check_gold_answer_lengths(
    tasks: Sequence[Task], grading: GradingPipeline, settings: RlSettings, source: object
) -> None:
    """Raise `InputError` if most gold answers are too long for a rule-based grader, unless it is set explicitly."""
    if grading.grader not in _BUILT_IN_GRADERS.values() or settings.grading.grader:
        return
    answer_tasks = [
        task for task in tasks if task.answerable and task.answers and get_reward_weight(task, settings.distill)
    ]
    long_tasks = [
        task for task in answer_tasks if min(len(_WORD.findall(answer)) for answer in task.answers) >= LONG_ANSWER_WORDS
    ]
    if len(long_tasks) > len(answer_tasks) / 2:
        raise InputError(
            f"{source}: {len(long_tasks):,} of {len(answer_tasks):,} tasks have gold answers of "
            f"{LONG_ANSWER_WORDS} words or more, such as {long_tasks[0].answers[0][:60]!r}, "
            "so string matching would rarely reward a correct response. "
            "Set `grading.judge`, such as openai:NAME, and leave `grading.grader` unset. "
            'Without a judge, set `grading.grader = "prose"`, or "exact" if responses must match exactly'
        )
