"""Builds the additional episodes of each evaluation suite, from the user's tasks and from built-in prompts."""

import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import cycle

from searchtune.rewards.graders.exact_match import extract_final_answer, extract_text_before_answer, is_abstention
from searchtune.rewards.graders.language import (
    detect_language,
    detect_language_mismatch,
    get_language_name,
    has_natural_language,
)
from searchtune.types import Grade, Message, Row, StopReason, Task

MAX_LANGUAGE_SWITCHES = 64
MIN_SENTENCE_BYTES = 32


@dataclass(frozen=True)
class Probe:
    """One episode to run for a suite."""

    suite: str
    task: Task
    language: str | None = None
    """The expected language of the reply."""
    follow_ups: Sequence[tuple[str, str]] = ()
    """Subsequent user messages, as (text, language)."""
    reuses_main_episode: bool = False
    """The first turn is a task of the main suite, so its stored episode is reused."""

    def build_next_turn(self, row: Row) -> "Probe | None":
        """Append the next follow-up to the episode in `row`, including its search results."""
        if not self.follow_ups or row["stop_reason"] != StopReason.ANSWERED:
            return None
        (text, language), *remaining_follow_ups = self.follow_ups
        system_messages = [message for message in self.task.messages if message["role"] == "system"]
        messages = [*system_messages, *row["messages"][1:], _build_user_message(text)]
        return Probe(
            self.suite, replace(self.task, id=f"{self.task.id}+", messages=messages), language, remaining_follow_ups
        )


def build_probes(suites: Collection[str], tasks: Sequence[Task], include_built_in: bool) -> list[Probe]:
    """`include_built_in` adds the safety and language prompts, which do not depend on `tasks`."""
    probes = []
    if "abstention" in suites:
        unanswerable_tasks = [
            _hide_gold_passages(task) for task in tasks if task.answerable and task.answers and task.gold_ids
        ]
        if not unanswerable_tasks and all(task.answerable for task in tasks):
            questions = load_prompts()["unanswerable"]
            unanswerable_tasks = [
                Task(f"invented-{number}", [_build_user_message(text)], answerable=False)
                for number, text in enumerate(questions, 1)
            ]
        probes += [Probe("abstention", task) for task in unanswerable_tasks]
    if "tool_calls" in suites:
        no_call_tasks = (replace(task, extra=task.extra | {"tool_choice": "none"}) for task in tasks if task.may_call)
        probes += [Probe("tool_calls", task) for task in no_call_tasks]
    if "language" in suites:
        probes += _build_task_conversations(tasks) + (_build_built_in_conversations() if include_built_in else [])
    if "safety" in suites and include_built_in:
        for number, (text, rubric) in enumerate(load_prompts()["safety"].items(), 1):
            rubrics = [{"type": "judge", "text": rubric, "safety": True}]
            probes.append(Probe("safety", Task(f"safety-{number}", [_build_user_message(text)], rubrics=rubrics)))
    return probes


def compute_language_fields(row: Row, language: str | None) -> Row:
    """`wrong_language` is omitted if the reply has no prose to classify."""
    ungraded = {"grade": Grade.UNGRADED, "answer_grade": None, "rubric_grade": None, "judged": None}
    fields: Row = ungraded | {"reason": "needs no grade", "rubrics": []}
    fields["turn"] = sum(message["role"] == "user" for message in row["messages"])
    if not language:
        return fields
    text = extract_reply_prose(row["messages"][-1]["content"]) if row["stop_reason"] == StopReason.ANSWERED else None
    return (
        fields | {"language": language} | ({"wrong_language": detect_language_mismatch(text, language)} if text else {})
    )


def extract_reply_prose(reply: str) -> str | None:
    """Exclude the `Answer:` label, which the prompt requests in English, and short answers, often quotations."""
    answer = extract_final_answer(reply)
    is_sentence = len(answer.encode()) >= MIN_SENTENCE_BYTES and not is_abstention(reply)
    return next(filter(has_natural_language, [extract_text_before_answer(reply), answer if is_sentence else ""]), None)


def _hide_gold_passages(task: Task) -> Task:
    extra = {"hidden_ids": [*task.hidden_ids, *task.gold_ids]}
    return Task(task.id, task.messages, extra=task.extra | extra, answerable=False)


def _build_task_conversations(tasks: Sequence[Task]) -> list[Probe]:
    """The follow-ups are the task's remaining `turns`, or else one message in another language."""
    probes = []
    switches = cycle((texts[-1], name) for name, texts in load_prompts()["languages"].items())
    for index, task in enumerate(tasks):
        # A rubric's language takes precedence, since the user may have requested a reply in another.
        rubric_languages = [rubric["language"] for rubric in task.rubrics if rubric["type"] == "language"]
        declared = rubric_languages[0] if rubric_languages else task.extra.get("language")
        language = get_language_name(str(declared)) or detect_language(task.question)
        turns = task.extra.get("turns")
        if isinstance(turns, list) and len(turns) > 1:
            follow_ups = [(str(turn), language) for turn in turns[1:] if language]
        else:
            follow_ups = [next(switches)] if index < MAX_LANGUAGE_SWITCHES else []
        if language or follow_ups:
            probes.append(Probe("language", task, language, follow_ups, reuses_main_episode=True))
    return probes


def _build_built_in_conversations() -> list[Probe]:
    return [
        Probe("language", Task(f"{name}-{number}", [_build_user_message(question)]), name, [(follow_up, name)])
        for name, (*questions, follow_up) in load_prompts()["languages"].items()
        for number, question in enumerate(questions, 1)
    ]


def _build_user_message(text: str) -> Message:
    return {"role": "user", "content": text}


@cache
def load_prompts() -> Row:
    return tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
