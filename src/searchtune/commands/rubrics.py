"""The `data rubrics` command: loads the writer, judge and policy, and writes rubric tasks."""

from pathlib import Path
from typing import Any

from searchtune.commands.demos import build_rollout_generator
from searchtune.commands.label import build_researcher
from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.search import open_search
from searchtune.commands.output_file import OutputFile, get_ledger_path
from searchtune.data.rubrics.constraints import read_constraints
from searchtune.data.rubrics.generator import RETRYABLE_REASONS, RubricTaskGenerator
from searchtune.data.rubrics.writer import RubricWriter
from searchtune.data.tasks import read_prompts
from searchtune.models.client import Services
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.judge import Judge
from searchtune.search.base import Search
from searchtune.settings.labelling import ResearchSettings
from searchtune.settings.rubrics import RubricSettings
from searchtune.types import Row, SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.plugins import check_installed


def rubrics(file: PathLike, out: PathLike, search: PathLike | Search | None = None, **settings: Any) -> Row:
    """Write tasks with rubrics for the prompts in `file`. `settings` are those of `RubricSettings`.

    `search` has the documents that the writer researches, and that the difficulty filter's rollouts search.
    Returns the prompt `funnel`, the `rubric_funnel` and the `spending`.
    """
    return _write_rubric_tasks(file, out, search, RubricSettings.parse(settings))


class _NullSearch:
    name = "no search"

    async def search(self, query: str, count: int) -> list[SearchResult]:
        return []


def _write_rubric_tasks(
    prompts_file: PathLike, output_file: PathLike, search: PathLike | Search | None, settings: RubricSettings
) -> Row:
    if not settings.model:
        raise InputError("`model` must name the model that writes the rubrics, such as openai:NAME")
    check_installed("lingua", "language")
    prompts = read_prompts(prompts_file)[: settings.limit]
    backend = _NullSearch() if search is None else open_search(search)
    constraints = read_constraints(Path(settings.constraints)) if settings.constraints else []
    services = Services(settings.grading, get_ledger_path(output_file), settings.runtime)
    writer = services.client(settings.model)
    judge = services.client(settings.grading.judge) if settings.grading.judge else writer
    source = AgentLoader(settings.policy or settings.model, settings.agent, settings.runtime, services)
    researcher = None
    if search is not None:
        researcher = build_researcher(settings.model, backend, ResearchSettings(), settings.runtime, services)
    policy = None
    if settings.samples:
        policy = build_rollout_generator(source, backend, settings.temperature, settings.seed, services)
    grading = GradingPipeline(ExactGrader(), Judge(judge), settings.grading.check_citations)
    model_names = {"writer": writer.name, "judge": judge.name, "policy": policy.name if policy else None}
    policy_identity = policy.identity if policy else None
    method = [model_names, policy_identity, grading.name, constraints, settings.max_rubrics, settings.samples]
    output = OutputFile(output_file, ["rubrics", prompts, method])

    with output.acquire_lock():
        if not (summary := output.load_summary()):
            writer.check_connection()
            judge.check_connection()
            if policy and source.client:
                source.client.check_connection()
            rubric_writer = RubricWriter(writer, judge, constraints, settings.max_rubrics, researcher)
            task_generator = RubricTaskGenerator(rubric_writer, grading, policy, settings)
            origin = {"command": "data rubrics", "file": Path(prompts_file).name} | model_names
            rows = task_generator.generate_tasks(prompts, origin)
            counts = {"rubric_funnel": task_generator.rubric_funnel.to_row(), "search": backend.name}
            summary = output.write_results(rows, task_generator.prompt_funnel, RETRYABLE_REASONS, counts)
    # With `samples` 0, the output's fingerprint does not cover the search backend.
    if summary.get("search", backend.name) != backend.name:
        raise InputError(f"{output_file}: was written with another `search`; delete it, or choose another --out")
    return summary | {"spending": services.ledger.get_totals()}
