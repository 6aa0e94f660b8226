"""The `Grader` protocol, final-answer extraction, and the exact-match grader."""

import re
from collections.abc import Sequence
from typing import Protocol

from searchtune.rewards.graders.refusals import is_refusal
from searchtune.rewards.graders.tokenizer import SYMBOL, normalize_symbol
from searchtune.types import Grade, Task, Verdict
from searchtune.utils.text import normalize_text

_ANSWER_MARKER = re.compile(
    r"(?:^|(?<=[.!?] ))[ \t*#>_]*(?:final )?answer[*_]*:|<answer>", re.IGNORECASE | re.MULTILINE
)
_CITATION = r"\[\^?(?:[a-z]+:)?[1-9]\d?\]"  # numbered markers only: others could contain a second guess
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\}){1,500})\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_LATEX_MATH = re.compile(r"\A([* ]*)(?:\$\$?|\\[(\[])([^$]{1,500}?)(?:\$\$?|\\[)\]])(?!\d)")


class Grader(Protocol):
    @property
    def name(self) -> str:
        """The description of the match rule in reports."""

    async def grade(self, task: Task, response: str) -> Grade | Verdict:
        """Return a `Verdict` to include a reason. An outage counts as ungraded, and any other error as incorrect."""


class ExactGrader:
    name = "exact match of the marked final answer, ignoring case, accents, punctuation and a leading article"

    async def grade(self, task: Task, response: str) -> Grade:
        if is_exact_match(task.answers, response):
            return Grade.CORRECT
        question = task.question if task.messages else ""
        return Grade.ABSTAINED if is_abstention(response, question) else Grade.INCORRECT


def extract_final_answer(response: str) -> str:
    r"""Return the text after the first `Answer:`, or inside `<answer>` or `\boxed{}`; without a marker, all of it.

    A second marker stays in the result, so that a second guess does not match.
    """
    *preamble, answer = _ANSWER_MARKER.split(response, maxsplit=1)
    if not has_answer_marker(answer):
        answer = answer.partition("</answer>")[0]
    if not preamble and (boxed_answers := _BOXED.findall(answer)):
        answer = " or ".join(dict.fromkeys(boxed_answers))
    return _unwrap_latex(answer)


def has_answer_marker(text: str) -> bool:
    return _ANSWER_MARKER.search(text) is not None


def extract_text_before_answer(response: str) -> str:
    """Return the text before the first `Answer:` or `<answer>`; without a marker, all of `response`."""
    return _ANSWER_MARKER.split(response, maxsplit=1)[0].strip()


def is_abstention(response: str, question: str = "") -> bool:
    return is_refusal(extract_final_answer(response), question)


def strip_answer_line(response: str) -> str:
    """Remove a final `Answer:` line, which the agent's prompt requires regardless of the task's format."""
    body, _, last_line = response.strip().rpartition("\n")
    return body if body.strip() and _ANSWER_MARKER.match(last_line) else response


def is_exact_match(answers: Sequence[str], response: str) -> bool:
    answer = extract_final_answer(response)
    # A marker directly after a word may be a subscript, as in `integer[24] [1]`, so both variants are compared.
    candidates = {answer, re.sub(_CITATION, "", answer), re.sub(rf"(?<![\w\]])(?:{_CITATION})+", "", answer)}
    return not set(map(_build_match_key, answers)).isdisjoint(map(_build_match_key, candidates))


def _build_match_key(text: str) -> tuple[str, ...]:
    text = _unwrap_latex(text).replace("\u2212", "-")
    if not any(map(str.isalnum, text)):  # an operator, or the band "!!!"
        stripped = re.sub(r"(?<=[^.])\.$", "", text).replace("**", "").strip("` ")
        return (stripped or text,)
    return (normalize_text(text), *map(normalize_symbol, SYMBOL.findall(text)))


def _unwrap_latex(text: str) -> str:
    text = _LATEX_TEXT.sub(r"\1", text)
    text = _BOXED.sub(r"\1", text).strip()
    return _LATEX_MATH.sub(r"\1\2", text).strip()
