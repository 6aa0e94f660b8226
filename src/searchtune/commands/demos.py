"""The `data demos` command: loads the teacher, and writes its demonstrations and the user's examples."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from searchtune.commands.drop_log import write_drop_log
from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.grading import build_grading_pipeline
from searchtune.commands.loaders.search import open_search
from searchtune.commands.output_file import OutputFile, get_ledger_path
from searchtune.data.conversations import FORMAT_VERSION, read_conversations
from searchtune.data.demonstrations.generator import generate_demonstrations
from searchtune.data.demonstrations.model_teacher import RETRYABLE_REASONS, ModelTeacher
from searchtune.data.demonstrations.rollouts import OutageInjectingSearch, RolloutGenerator
from searchtune.data.tasks import read_prompts, read_tasks
from searchtune.models.client import Services
from searchtune.rewards.graders.judge import Judge
from searchtune.rewards.graders.language import parse_language_names
from searchtune.search.base import Search
from searchtune.search.index.local_search import Index
from searchtune.settings.agent import AgentSettings
from searchtune.settings.demos import DemoSettings
from searchtune.types import Row, Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger
from searchtune.utils.plugins import check_installed

# Excluded from the output's fingerprint: these may change on resume, or are fingerprinted by content.
_UNHASHED_SETTINGS = {"model", "prompts", "examples", "runtime", "grading"}


def demos(tasks: PathLike, search: PathLike | Search, out: PathLike, **settings: Any) -> Row:
    """Write SFT conversations. `settings` are those of `DemoSettings`.

    Returns the task `funnel`, counts of `conversations` by length and of scenarios (`lessons`), and the `spending`.
    """
    return _write_demonstrations(tasks, open_search(search), out, DemoSettings.parse(settings))


def build_rollout_generator(
    source: AgentLoader, search: Search, temperature: float, seed: int, services: Services
) -> RolloutGenerator:
    name = source.client.name if source.client else f"local model {source.model_fingerprint}"
    agent_settings = _dump_agent_settings(source.settings)
    identity = compute_fingerprint([source.model_fingerprint, agent_settings, search.name, temperature, seed])
    return RolloutGenerator(
        name, identity, partial(source.load_agent, OutageInjectingSearch(search), temperature), services.cache, seed
    )


def _write_demonstrations(tasks_file: PathLike, search: Search, output_file: PathLike, settings: DemoSettings) -> Row:
    if settings.prompts and not settings.model:
        raise InputError("`prompts` need a teacher `model` to answer them")
    if (settings.fill or not settings.model) and not isinstance(search, Index):
        raise InputError(
            "without a teacher `model`, or with `fill`, `search` must be an index, in which `gold_ids` can be looked up"
        )
    tasks, file_names_by_id = _read_tasks_and_prompts(Path(tasks_file), settings)
    examples = [row for path in settings.examples for row in _read_examples(Path(path))]
    services = Services(settings.grading, get_ledger_path(output_file), settings.runtime)
    teacher = None
    teacher_identity = None
    if settings.model:
        teacher = _load_teacher(settings.model, search, output_file, settings, services)
        teacher_identity = [teacher.rollout_generator.identity, teacher.grading.name]
        settings = teacher.settings
    # Default values of these settings are omitted, so that files written before these existed still match.
    omitted_names = {"style", "fill", "paired"} - settings.model_dump(exclude_defaults=True).keys()
    hashed_settings = settings.model_dump(exclude=_UNHASHED_SETTINGS | omitted_names)
    method = (hashed_settings | {"agent": _dump_agent_settings(settings.agent)}, teacher_identity)
    output = OutputFile(output_file, ["demos", tasks, examples, search.name, method])

    with output.acquire_lock():
        if not (summary := output.load_summary()):
            if teacher:
                teacher.translator.check_connection()
            rows, funnel = _generate_rows(tasks, search, settings, teacher, output_file)
            if not rows and not teacher:
                drop_summary = ", ".join(f"{count:,} {reason}" for reason, count in funnel.drop_counts.items())
                raise InputError(f"{tasks_file}: no task gave a demonstration ({drop_summary})")
            for row in rows:
                origin = row["origin"]
                origin["files"] = list(dict.fromkeys(file_names_by_id[task_id] for task_id in origin["task_ids"]))
            if rows:
                rows += examples
            summary = output.write_results(rows, funnel, RETRYABLE_REASONS, _summarize_rows(rows))
    return summary | {"spending": services.ledger.get_totals()}


def _generate_rows(
    tasks: list[Task], search: Search, settings: DemoSettings, teacher: ModelTeacher | None, output_file: PathLike
) -> tuple[list[Row], Funnel]:
    """Return the conversations and the task funnel, and write the log of dropped tasks."""
    rows, dropped_tasks = generate_demonstrations(tasks, search, settings, teacher)
    rules_by_id = {dropped_task["id"]: dropped_task["rule"] for dropped_task in dropped_tasks}
    if teacher and settings.fill and rules_by_id:
        logger.warning(f"The teacher model failed {len(rules_by_id):,} of {len(tasks):,} tasks; the script tries them")
        script_rows, _ = generate_demonstrations([task for task in tasks if task.id in rules_by_id], search, settings)
        rows += script_rows
        for task_id in (task_id for row in script_rows for task_id in row["origin"]["task_ids"]):
            del rules_by_id[task_id]
    write_drop_log(output_file, dropped_tasks)
    funnel = Funnel()
    for task in tasks:
        funnel.record_outcome(rules_by_id.get(task.id))
    return rows, funnel


def _dump_agent_settings(settings: AgentSettings) -> Row:
    """Return the settings that determine a rollout. Unset ones are omitted, so that older fingerprints match."""
    return settings.model_dump(exclude={"call_seconds"}, exclude_none=True)


def _read_tasks_and_prompts(tasks_file: Path, settings: DemoSettings) -> tuple[list[Task], dict[str, str]]:
    """Return the tasks, followed by those of `settings.prompts`, and the source file name of each task id."""
    tasks = read_tasks(tasks_file)[: settings.limit]
    file_names_by_id = dict.fromkeys((task.id for task in tasks), tasks_file.name)
    for path in dict.fromkeys(settings.prompts):
        for prompt in read_prompts(path)[: settings.limit]:
            task_id = prompt.id
            while task_id in file_names_by_id:  # ids are unique only within a file
                task_id += "+"
            tasks.append(replace(prompt, id=task_id))
            file_names_by_id[task_id] = Path(path).name
    return tasks, file_names_by_id


def _read_examples(path: Path) -> list[Row]:
    rows = []
    for number, transcript in enumerate(read_conversations(path), 1):
        optional_fields = {
            "tools": transcript.tools,
            "budget": transcript.budget,
            "agent": transcript.agent.dump_explicit() if transcript.agent else None,
        }
        rows.append(
            {"id": f"{path.name}-{number}", "messages": transcript.messages, "format_version": FORMAT_VERSION}
            | {name: value for name, value in optional_fields.items() if value is not None}
            | {"lessons": ["example"], "origin": {"command": "data demos", "files": [path.name], "row": number}}
        )
    return rows


def _load_teacher(
    model: str, search: Search, output_file: PathLike, settings: DemoSettings, services: Services
) -> ModelTeacher:
    check_installed("lingua", "language")
    languages = parse_language_names(settings.languages)
    source = AgentLoader(model, settings.agent, settings.runtime, services)
    client = services.client(model)
    # Grade as in training, so that RL would reward every demonstration.
    grading_settings = settings.grading.model_copy(update={"judge": settings.judge})
    grading = build_grading_pipeline(
        grading_settings, get_ledger_path(output_file), training=True, runtime=settings.runtime
    )
    grading.judge = grading.judge or Judge(client)
    rollout_generator = build_rollout_generator(source, search, settings.temperature, settings.seed, services)
    settings = settings.model_copy(update={"agent": source.settings, "languages": languages})
    return ModelTeacher(rollout_generator.name, rollout_generator, client, grading, settings)


def _summarize_rows(rows: list[Row]) -> Row:
    turn_counts = Counter(min(3, sum(message["role"] == "user" for message in row["messages"])) for row in rows)
    return {
        "conversations": {"one turn": turn_counts[1], "two turns": turn_counts[2], "more turns": turn_counts[3]},
        "lessons": dict(Counter(name for row in rows for name in row["lessons"]).most_common()),
    }
