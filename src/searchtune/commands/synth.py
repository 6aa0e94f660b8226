"""The `data synth` and `data formats` commands."""

from collections import Counter
from pathlib import Path
from typing import Any

from searchtune.commands.drop_log import write_drop_log
from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.result_format import load_result_format
from searchtune.commands.loaders.search import open_search
from searchtune.commands.output_file import OutputFile, get_ledger_path
from searchtune.data.synthesis.collection import QuestionCollector, QuestionDeduplicator, SeedSampler
from searchtune.data.synthesis.drafts import Kind, QuestionWriter
from searchtune.data.synthesis.format_requests import append_format_requests
from searchtune.data.synthesis.generator import SINGLE_SOLVER_RUNS, QuestionGenerator
from searchtune.data.synthesis.mixture import collect_mixture, compute_target_counts, split_by_entity
from searchtune.data.synthesis.model_writer import ModelWriter
from searchtune.data.synthesis.pattern_writer import PatternWriter
from searchtune.data.synthesis.reference_writer import ReferenceWriter
from searchtune.data.synthesis.review import DraftReviewer
from searchtune.data.synthesis.rule_writer import RuleWriter
from searchtune.data.tasks import parse_task, read_tasks, serialize_task
from searchtune.models.client import Services
from searchtune.rewards.graders.language import parse_language_names
from searchtune.search.base import Search
from searchtune.search.index.local_search import Index
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.synthesis import FormatCommandSettings, SynthCommandSettings, SynthSettings
from searchtune.types import Row, Task
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.readers.formats import read_rows, read_text
from searchtune.utils.readers.rows import coerce_text, pop_field
from searchtune.utils.run_directory import open_run_directory

SOLVER_TEMPERATURE = 0.7
# Defaults for `patience`. Attempts with solvers cost requests, so their limit is lower.
MAX_DROPS_WITH_SOLVERS = 200
MAX_DROPS_WITHOUT_SOLVERS = 50_000


def synth(search: PathLike | Search, out: PathLike, test_out: PathLike | None = None, **settings: Any) -> Row:
    """Write questions about the documents in `search`. See `SynthCommand`, and `generate_questions` for the result."""
    command = SynthCommandSettings.parse(settings)
    train_path = Path(out)
    test_path = Path(test_out) if test_out else train_path.parent / f"{train_path.stem}.test{train_path.suffix}"
    services = Services(command, get_ledger_path(out), command.runtime)
    return generate_questions(
        command, open_search(search), train_path, test_path, services, command.agent, command.runtime, command.seed
    )


def generate_questions(
    settings: SynthSettings,
    search: Search,
    train_path: Path,
    test_path: Path,
    services: Services,
    agent_settings: AgentSettings,
    runtime: RuntimeSettings,
    seed: int = 0,
) -> Row:
    """Return `funnels` and `kinds` per question kind, `files` with their row counts, `formats` and `spending`.

    An empty split is not written. Attempts are journaled next to `train_path`, so the same call resumes the job.
    """
    if train_path.resolve() == test_path.resolve():
        raise InputError(f"{train_path}: the training and test questions need separate files")
    queries = read_queries(Path(settings.seeds)) if settings.seeds else []
    examples = read_queries(Path(settings.examples)) if settings.examples else []
    parse_language_names(settings.formats.languages)  # validate before any request
    ledger_path = get_ledger_path(train_path)
    agent_settings = agent_settings.apply_defaults(load_result_format(ledger_path))
    writers = _build_writers(settings, search, services, examples, seed)
    seed_source = queries or (search if isinstance(search, Index) else None)
    if not seed_source:
        raise InputError("seeds can be sampled only from a local index; set `seeds` to a file of queries")
    solver_names = settings.solvers or ([settings.writer] if settings.writer else [])
    sources = {name: AgentLoader(name, agent_settings, runtime, services) for name in solver_names}
    labels = {
        name: source.client.name if source.client else f"local model {source.model_fingerprint}"
        for name, source in sources.items()
    }
    solver_runs = solver_names * SINGLE_SOLVER_RUNS if len(solver_names) == 1 else solver_names

    # `config` determines each attempt's result. The other settings only select attempts, so they may change on resume.
    config = {
        "stage": "synth",
        "search": search.name,
        "seed": seed,
        "writer": writers[Kind.MULTI_HOP].name,
        "solvers": [labels[name] for name in solver_runs],
        "min_links": settings.min_links,
        "max_links": settings.max_links,
        "unanswerable": bool(settings.unanswerable),
        "agent": agent_settings.dump_all(),
        "fingerprints": {"seeds": compute_fingerprint(queries), "examples": compute_fingerprint(examples)},
    }
    if settings.style != "trivia":
        config["style"] = settings.style
    # Default values of `kinds` and `style` are omitted, so that files written before these existed still match.
    omitted_names = {"seeds", "examples", "patience", "style", *([] if settings.kinds else ["kinds"])}
    selection = settings.model_dump(include=set(SynthSettings.model_fields) - omitted_names)
    outputs = {path: OutputFile(path, [config, selection]) for path in (train_path, test_path)}
    deduplicator = QuestionDeduplicator()

    def build_collector(generator: QuestionGenerator, journal_name: str, max_drops: int) -> QuestionCollector:
        seeds = SeedSampler(seed_source, seed)
        concurrency = runtime.get_concurrency()
        return QuestionCollector(
            generator, seeds, ledger_path / journal_name, settings.per_seed, max_drops, concurrency, deduplicator
        )

    with open_run_directory(ledger_path, config):
        solvers = []
        if compute_target_counts(settings).get(Kind.MULTI_HOP) or settings.kinds.get("multi_hop"):
            agents = {name: source.load_agent(search, SOLVER_TEMPERATURE) for name, source in sources.items()}
            solvers = [(labels[name], agents[name]) for name in solver_runs]
        reviewer = DraftReviewer(list(map(services.client, sources)), search) if sources else None
        needs_evidence = bool(settings.unanswerable)
        generator = QuestionGenerator(
            writers, search, agent_settings, needs_evidence, solvers, reviewer, settings.style == "trivia"
        )
        max_drops = settings.patience or (MAX_DROPS_WITH_SOLVERS if sources else MAX_DROPS_WITHOUT_SOLVERS)
        collectors = [build_collector(generator, "attempts.jsonl", max_drops)]
        if settings.writer and settings.fill and settings.style == "documentation" and isinstance(search, Index):
            fill_writers = dict.fromkeys(Kind, PatternWriter(search, examples, seed))
            fill_generator = QuestionGenerator(fill_writers, search, agent_settings, needs_evidence)
            collectors.append(build_collector(fill_generator, "built-in.jsonl", MAX_DROPS_WITHOUT_SOLVERS))
        try:
            entries, funnels = collect_mixture(collectors[0], settings, seed, *collectors[1:])
        finally:  # also after a stop at the spending cap
            write_drop_log(train_path, [draft for collector in collectors for draft in collector.dropped_drafts])
        row_counts = {}
        format_count = 0
        for path, rows in zip(outputs, split_by_entity(entries, settings.test_share), strict=True):
            tasks, format_funnel = append_format_requests(
                [parse_task(dict(row)) for row in rows], settings.formats, seed
            )
            if tasks:
                outputs[path].write_rows(map(_build_question_row, tasks))
                row_counts[str(path)] = len(tasks)
                format_count += format_funnel.accepted_count
    return {
        "funnels": {kind: funnel.to_row() for kind, funnel in funnels.items()},
        "kinds": dict(Counter(entry["row"]["kind"] for entry in entries).most_common()),
        "files": row_counts,
        "formats": format_count,
        "spending": services.ledger.get_totals(),
    }


def read_queries(path: Path) -> list[str]:
    """Read one query per line of a .txt file, or the `query` or `question` field of any other file's rows."""

    def parse_query(row: Row) -> str:
        fields = ", ".join(row)
        if (value := pop_field(row, "query", "question", "seed")) is None:
            raise InputError(f"a row needs a `query` or a `question`; this row's fields are: {fields}")
        return coerce_text(value, "query")

    lines = read_text(path).splitlines() if path.suffix.lower() == ".txt" else read_rows(path, parse_query)
    if not (queries := list(dict.fromkeys(" ".join(line.split()) for line in lines if line.strip()))):
        raise InputError(f"{path}: no queries or questions")
    return queries


def formats(tasks: PathLike, out: PathLike, **settings: Any) -> Row:
    """Copy the tasks, add a format request to a share of them, and return the funnel. See `FormatCommand`."""
    command = FormatCommandSettings.parse(settings)
    input_tasks = read_tasks(Path(tasks))
    output_tasks, funnel = append_format_requests(input_tasks, command, command.seed)
    OutputFile(out, ["formats", input_tasks, command.dump_all()]).write_rows(map(serialize_task, output_tasks))
    return funnel.to_row()


def _build_writers(
    settings: SynthSettings, search: Search, services: Services, examples: list[str], seed: int
) -> dict[Kind, QuestionWriter]:
    chain_lengths = range(settings.min_links, settings.max_links + 1)
    entity_kinds = [Kind.MULTI_HOP, Kind.SINGLE_HOP]
    entity_writer: QuestionWriter
    reference_writer: QuestionWriter
    if settings.writer:
        client = services.client(settings.writer)
        entity_writer = ModelWriter(client, search, chain_lengths, examples, seed)
        reference_writer = ReferenceWriter(client, search, examples, seed)
    elif not isinstance(search, Index):
        raise InputError("the built-in writer reads a local index; with another search, set a `writer`")
    elif settings.max_links < 3:
        raise InputError("the built-in writer's chains have 3 or 4 links; raise `max_links`, or set a `writer`")
    else:
        entity_writer = RuleWriter(search, chain_lengths, examples, seed)
        reference_writer = PatternWriter(search, examples, seed)
        if settings.style == "trivia":
            entity_kinds.append(Kind.HOW_TO)  # with typed rubrics, which need no judge
    return {kind: entity_writer if kind in entity_kinds else reference_writer for kind in Kind}


def _build_question_row(task: Task) -> Row:
    fields = {key: value for key, value in serialize_task(task).items() if key != "messages"}
    return {"id": task.id, "question": task.question} | fields
