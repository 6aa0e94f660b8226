"""Format requests: an instruction appended to a question, and the typed rubrics that check it."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from searchtune.rewards.graders.language import parse_language_names
from searchtune.rewards.graders.rubrics import validate_rubrics
from searchtune.settings.synthesis import FormatSettings
from searchtune.types import Row, Task
from searchtune.utils.funnel import Funnel
from searchtune.utils.seeds import create_rng


def append_format_requests(tasks: Sequence[Task], settings: FormatSettings, seed: int = 0) -> tuple[list[Task], Funnel]:
    """Return all `tasks`, with a request added to `settings.share` of them. The funnel drops the unchanged ones."""
    languages = parse_language_names(settings.languages)
    kinds: list[str] = [*settings.kinds, "language"] if languages else list(settings.kinds)
    funnel = Funnel()
    output_tasks = []
    for task in tasks:
        rng = create_rng(seed, "format", task.id)
        if task.rubrics or not task.answers or not task.answerable:
            funnel.record_dropped("has rubrics, or no answer")
        elif rng.random() >= settings.share:
            funnel.record_dropped("not drawn")
        else:
            funnel.record_accepted()
            kind = rng.choice(kinds)
            request, rubrics = _sample_request(kind, languages, rng)
            messages = [*task.messages[:-1], task.messages[-1] | {"content": f"{task.question}\n\n{request}"}]
            extra = task.extra | {"format": kind}
            task = replace(task, messages=messages, rubrics=validate_rubrics(rubrics), extra=extra)
        output_tasks.append(task)
    return output_tasks, funnel


def strip_format_request(question: str) -> str:
    """Remove the last paragraph, which `append_format_requests` added if the task has a `format` field."""
    return question.rpartition("\n\n")[0] or question


def _sample_request(kind: str, languages: list[str], rng: Random) -> tuple[str, list[Row]]:
    """Every request asks for more than the answer, which alone would meet a language or maximum-length rubric."""
    if kind == "list":
        numbered = rng.random() < 0.5
        template = rng.choice(
            ["Show what you found as a {} list.", "Set out the facts behind your answer in a {} list."]
        )
        return template.format("numbered" if numbered else "bulleted"), [{"type": "list", "numbered": numbered}]
    if kind == "table":
        columns = rng.choice([["Fact", "Source"], ["Step", "Finding"], ["Question", "Answer"]])
        template = rng.choice(
            ["Show what you found in a table with the columns {} and {}.", "Include a table of {} and {}."]
        )
        return template.format(*(f'"{name}"' for name in columns)), [{"type": "table", "columns": columns}]
    if kind == "json":
        keys = ["answer", rng.choice(["evidence", "reason", "sources"])]
        template = rng.choice(
            ['Reply with a JSON object with the keys "{}" and "{}".', 'Use JSON, with "{}" and "{}" keys.']
        )
        return template.format(*keys), [{"type": "json", "keys": keys}]
    if kind == "length":
        unit, minimum, maximum = rng.choice(
            [("words", 10, 30), ("words", 20, 60), ("words", 40, 80), ("sentences", 2, 3)]
        )
        template = rng.choice(["Explain in {} to {} {}.", "Your reply must be between {} and {} {} long."])
        return template.format(minimum, maximum, unit), [
            {"type": "length", "unit": unit, "min": minimum, "max": maximum}
        ]
    language = rng.choice(languages)
    template = (
        rng.choice(["Explain in {}", "Write your reply in {}"]) + ", in ten words or more. Do not translate names."
    )
    return template.format(language), [{"type": "language", "language": language}, {"type": "length", "min": 10}]
