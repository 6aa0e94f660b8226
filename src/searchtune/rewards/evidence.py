"""A task's evidence, which is its gold passages and the text of its answer, and the turns that retrieved it."""

import regex

from searchtune.rewards.graders.key_terms import is_sentence
from searchtune.rewards.graders.turns import count_prompt_messages, get_result_ids
from searchtune.search.index.tokenizer import UNSPACED_SCRIPTS
from searchtune.types import Message, Task, Trajectory
from searchtune.utils.text import is_yes_or_no, normalize_text

ANSWER_TEXT = None
"""The evidence item that stands for the answer's text. Every other item is a passage id."""
_WORD_BOUNDARIES = regex.compile(rf"([{UNSPACED_SCRIPTS}])|['\u2019]s\b")

type Evidence = frozenset[str | None]


def normalize_words(text: str) -> str:
    """Pad with spaces and drop possessives, for whole-word matching. In unspaced scripts, a character is a word."""
    return " {} ".format(normalize_text(_WORD_BOUNDARIES.sub(r" \1 ", text)))


def get_gold_ids(task: Task) -> set[str]:
    """Return the gold passage ids that the task does not hide."""
    return set(map(str, task.gold_ids)) - set(task.hidden_ids)


def is_guessable(task: Task) -> bool:
    """Whether an answer is yes or no, or occurs in the question, as in "Which is older, A or B?"."""
    question = normalize_words(task.question)
    return any(is_yes_or_no(answer) or normalize_words(answer) in question for answer in task.answers)


def get_retrievable_answers(task: Task) -> list[str]:
    """Return the answers to match literally in the output of `normalize_words`."""
    answers = [] if is_guessable(task) else task.answers
    return [normalize_words(answer) for answer in answers if normalize_text(answer) and not is_sentence(answer)]


def list_task_evidence(task: Task) -> Evidence:
    if not task.answerable:
        return frozenset()
    return frozenset([*get_gold_ids(task), *([ANSWER_TEXT] if get_retrievable_answers(task) else [])])


def track_evidence(rollout: Trajectory) -> list[Evidence]:
    """Return the evidence that had been retrieved before each turn, and then all that was retrieved."""
    gold_ids, answers = get_gold_ids(rollout.task), get_retrievable_answers(rollout.task)
    prompt_length = count_prompt_messages(rollout.messages)

    def find_evidence(message: Message) -> set[str | None]:
        is_result = message["role"] == "tool" or message.get("result_ids")
        words = normalize_words(message["content"]) if answers and is_result else ""
        has_answer = any(answer in words for answer in answers)
        return {*gold_ids.intersection(get_result_ids([message])), *([ANSWER_TEXT] if has_answer else [])}

    history: list[Evidence] = []
    evidence: Evidence = frozenset()
    for index, message in enumerate(rollout.messages):
        if index >= prompt_length and message["role"] == "assistant":
            history.append(evidence)
        elif rollout.task.answerable:
            evidence |= find_evidence(message)
    return [*history, evidence]
