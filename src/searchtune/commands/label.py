"""The `data label` command: loads the model, labels real questions from the documents, and writes them as tasks."""

from functools import partial
from pathlib import Path
from typing import Any

from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.search import open_search
from searchtune.commands.output_file import OutputFile, get_ledger_path, validate_jsonl_path
from searchtune.data.labelling.generator import RETRYABLE_REASONS, QuestionLabeller
from searchtune.data.labelling.questions import split_conversations
from searchtune.data.labelling.research import Researcher, build_research_agent_settings
from searchtune.data.labelling.verification import LabelVerifier
from searchtune.data.tasks import read_questions
from searchtune.models.client import Services
from searchtune.rewards.support.judge import JudgeSupportScorer
from searchtune.search.base import Search
from searchtune.settings.labelling import LabelSettings, ResearchSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.logging import logger


def label(questions: PathLike, search: PathLike | Search, out: PathLike, **settings: Any) -> Row:
    """Write a task for each question in a text file, a table or a chat log. `settings` are those of `LabelSettings`.

    Returns the question `funnel`, the `point_funnel`, the number of `unanswerable` tasks, the `dropped_file` that
    lists the other questions, and the `spending`.
    """
    return _write_labelled_tasks(questions, search, out, LabelSettings.parse(settings))


def build_researcher(
    model: str, search: Search, settings: ResearchSettings, runtime: RuntimeSettings, services: Services
) -> Researcher:
    source = AgentLoader(model, build_research_agent_settings(settings), runtime, services)
    identity = compute_fingerprint([source.model_fingerprint, source.settings.dump_explicit(), search.name])
    return Researcher(identity, partial(source.load_agent, search, 0.0, force_answer=True), services.cache)


def _write_labelled_tasks(
    questions_file: PathLike, search: PathLike | Search, output_file: PathLike, settings: LabelSettings
) -> Row:
    if not settings.model:
        raise InputError("`model` must name the model that labels the questions, such as openai:NAME")
    dropped_file = validate_jsonl_path(output_file).with_suffix(".dropped.jsonl")
    questions = split_conversations(read_questions(questions_file))[: settings.limit]
    services = Services(settings.grading, get_ledger_path(output_file), settings.runtime)
    writer = services.client(settings.model)
    judge = services.client(settings.grading.judge) if settings.grading.judge else writer
    backend = open_search(search)
    researcher = build_researcher(settings.model, backend, settings, settings.runtime, services)
    inputs = ["label", questions, researcher.identity, judge.name, settings.max_points]
    output = OutputFile(output_file, inputs)
    # The stamp has no inputs, so that deleting `output_file` is enough to run with other questions or settings.
    dropped_output = OutputFile(dropped_file, ["label"])

    with output.acquire_lock():
        if not (summary := output.load_summary()):
            writer.check_connection()
            judge.check_connection()
            verifier = LabelVerifier(JudgeSupportScorer(judge), settings.max_points)
            labeller = QuestionLabeller(researcher, writer, verifier, settings)
            origin = {"command": "data label", "file": Path(questions_file).name}
            origin |= {"writer": writer.name, "judge": judge.name, "search": backend.name}
            rows, dropped_rows = labeller.label_questions(questions, origin)
            dropped_output.write_rows(dropped_rows)
            if not rows:
                logger.info(f"Dropped questions, with reasons: {dropped_file}")
            counts = {
                "point_funnel": labeller.point_funnel.to_row(),
                "unanswerable": sum("answers" not in row for row in rows),
            }
            summary = output.write_results(rows, labeller.question_funnel, RETRYABLE_REASONS, counts)
    return summary | {"dropped_file": str(dropped_file), "spending": services.ledger.get_totals()}
