"""The `index` and `search` commands: build a local index, query a backend and measure its recall."""

from pathlib import Path
from typing import Any

from searchtune.commands.loaders.search import open_search
from searchtune.search.base import Search
from searchtune.search.excerpt import estimate_token_count, select_excerpts
from searchtune.search.index.local_search import Index
from searchtune.search.index.update import update_index
from searchtune.search.ingest.sources import SourceFile, find_sources
from searchtune.settings.agent import SearchSettings
from searchtune.settings.index import IndexSettings
from searchtune.types import Row, SearchResult
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, Paths, compute_fingerprint, to_path_sequence
from searchtune.utils.logging import logger

LENGTH_SAMPLE_SIZE = 5000


def index(paths: Paths, out: PathLike, remove: Paths = (), only: bool = False, **settings: Any) -> Index:
    """Add documents, passage tables or directories of them to the index in `out`, and update it.

    `remove` lists previously added paths to drop. `only` discards all previous paths and settings. `settings` are the
    fields of `IndexSettings`.
    """
    index_directory = Path(out).resolve()
    update_index(
        index_directory, _normalize_paths(paths), _normalize_paths(remove), IndexSettings.parse(settings), only
    )
    search_index = Index(index_directory)
    roots = ", ".join(search_index.manifest.roots)
    logger.info(f"{len(search_index):,} passages are indexed in {out}, from {roots}"[:300])
    return search_index


def retrieve(query: str, search: PathLike | Search, **settings: Any) -> list[SearchResult]:
    """Return the results for `query` as an agent would see them. `settings` are the fields of `SearchSettings`."""
    search_settings = SearchSettings.parse(settings)
    backend = open_search(search)
    [results] = map_concurrently(lambda text: backend.search(text, search_settings.results), [query], max_concurrency=1)
    return select_excerpts(results, query, search_settings)


def recall(tasks: PathLike, search: PathLike | Search, **settings: Any) -> Row:
    """Measure recall with one search per task. `settings` are the fields of `SearchSettings`.

    Returns `measures`, each with its recall `at` several cutoffs: `gold` and `all_gold` for tasks with `gold_ids`,
    `answer` and `answer_shown` for those with short `answers`, and `key_terms` and `key_terms_shown` for long ones.
    """
    from searchtune.data.tasks import read_questions
    from searchtune.evals.recall import compute_recall
    from searchtune.rewards.evidence import get_gold_ids

    search_settings = SearchSettings.parse(settings)
    task_list = read_questions(tasks)
    backend = open_search(search)
    expected_ids = set().union(*map(get_gold_ids, task_list))
    if isinstance(backend, Index):
        missing_ids = sorted(passage_id for passage_id in expected_ids if not backend.get(passage_id))
        if missing_ids:
            logger.warning(
                f"{len(missing_ids):,} of the {len(expected_ids):,} `gold_ids` are not in the index, "
                f"such as {missing_ids[0]!r}"
            )
    summary = compute_recall(task_list, backend, search_settings)
    if not summary["measures"]:
        raise InputError(f"{tasks}: no task has `gold_ids`, or `answers` that a passage could contain")
    return summary


def measure_passages(paths: Paths, settings: IndexSettings) -> tuple[int, float]:
    """Parse every file that `index` would read, and return the passage count and their mean estimated tokens."""
    count = sample_tokens = 0
    for source in _list_sources(paths, settings):
        for passage in source.read_passages(settings.passage_tokens):
            count += 1
            if count <= LENGTH_SAMPLE_SIZE:
                sample_tokens += estimate_token_count(passage.text)
    return count, sample_tokens / max(1, min(count, LENGTH_SAMPLE_SIZE))


def fingerprint_sources(paths: Paths, settings: IndexSettings) -> str:
    """Hash the names and contents of the files that `index` would read."""
    sources = _list_sources(paths, settings)
    return compute_fingerprint([(source.name, source.compute_digest(settings.passage_tokens)) for source in sources])


def _normalize_paths(paths: Paths) -> list[Path]:
    return list(map(Path, to_path_sequence(paths)))


def _list_sources(paths: Paths, settings: IndexSettings) -> list[SourceFile]:
    roots = [path.resolve() for path in _normalize_paths(paths)]
    sources_by_path = {
        source.path: source for root in roots for source in find_sources(root.name, root, settings.exclude)
    }
    return list(sources_by_path.values())
