"""Builds an index, or updates it incrementally and atomically from its source files."""

import errno
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from searchtune.search.index.encoders import load_models
from searchtune.search.index.manifest import MANIFEST_FILE, REBUILD_ADVICE, IndexedFile, IndexManifest
from searchtune.search.index.store import PassageStore, open_index_writer
from searchtune.search.ingest.sources import SourceFile, find_sources, select_root_name
from searchtune.settings.index import IndexSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import annotate_write_errors, lock_path, remove_path, write_atomically
from searchtune.utils.logging import logger, track_progress

MAX_REMOVED_RATIO = 0.1
"""Removed passages still count in BM25's document frequencies, so the store is rebuilt above this ratio."""
_INDEX_DATA_NAME = re.compile(r"\.?(terms|vectors)-[0-9a-f]{16}(\.\w+)*")

PlannedFile = tuple[IndexedFile, SourceFile | None]
"""A file of the updated index, with its source if it must be read."""


def update_index(
    directory: Path, paths: Sequence[Path], removed_paths: Sequence[Path], overrides: IndexSettings, only: bool
) -> None:
    """Add `paths`, remove `removed_paths` and reread changed files. `only` discards all earlier paths and settings."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
    with _lock_index_directory(directory):
        is_new_index = paths and not (directory / MANIFEST_FILE).exists()
        old = IndexManifest() if is_new_index else IndexManifest.load(directory)
        settings = IndexSettings.parse(({} if only else old.settings.dump_all()) | _resolve_model_paths(overrides))
        added_paths = [path.resolve() for path in paths]
        roots = _update_roots(old, added_paths, removed_paths, only)
        plan = list(_plan_files(old, roots, settings, set(map(str, added_paths))))
        if old.is_version_2:
            logger.info(f"{directory} keeps format version 2; for better reading and ranking, {REBUILD_ADVICE}")
            if only and roots.keys() == old.roots.keys() and settings.exclude == old.settings.exclude:
                plan = _omit_formerly_skipped_files(plan, old, (directory / MANIFEST_FILE).stat().st_mtime)
        load_models(settings)  # fail on an invalid model name before indexing
        new = IndexManifest(format_version=old.format_version, settings=settings, roots=roots)
        new = _write_terms(directory, old, new, plan)
        if settings.hybrid:
            _update_vectors(directory, old, new)
        new.save(directory)
        _remove_stale_data(directory, new)
        _log_changes(old, new)
        if duplicate_id := PassageStore(directory, new).find_duplicate_id():
            logger.warning(
                f"Several passages have the id {duplicate_id!r}; tasks that refer to passages need unique ids"
            )


def _resolve_model_paths(overrides: IndexSettings) -> dict[str, object]:
    """Return the explicit settings with absolute model directories, so that they load from any working directory."""
    values = overrides.dump_explicit()
    model_paths = {key: Path(value) for key, value in values.items() if key in ("embedder", "reranker")}
    return values | {key: path.resolve() for key, path in model_paths.items() if path.is_dir()}


@contextmanager
def _lock_index_directory(directory: Path) -> Iterator[None]:
    unrelated_paths = (path for path in directory.glob("[!.]*") if not _INDEX_DATA_NAME.fullmatch(path.name))
    if directory.is_file() or (not (directory / MANIFEST_FILE).exists() and any(unrelated_paths)):
        raise InputError(f"{directory}: exists and is not an index; choose another --out")
    existed = directory.exists()
    try:
        with lock_path(directory / MANIFEST_FILE), annotate_write_errors(directory):
            yield
    finally:
        if not existed:
            with suppress(OSError):
                directory.rmdir()  # succeeds only if nothing was written


def _update_roots(
    old: IndexManifest, added_paths: Sequence[Path], removed_paths: Sequence[Path], only: bool
) -> dict[str, str]:
    roots = {} if only else dict(old.roots)
    for path in removed_paths:
        roots.pop(_find_root_name(old, path), None)
    for path in added_paths:
        if str(path) not in roots.values():
            moved_names = (name for name, root_path in roots.items() if _has_moved(old, name, Path(root_path), path))
            roots[next(moved_names, None) or select_root_name(path, roots)] = str(path)
    return roots


def _find_root_name(manifest: IndexManifest, path: Path) -> str:
    """`path` may be a root's path or its name."""
    for name, root_path in manifest.roots.items():
        if str(path.resolve()) == root_path or path == Path(name):
            return name
    raise InputError(
        f"{path}: not one of the index's paths, which are {', '.join(manifest.roots.values())}. "
        "To remove a file inside a directory, delete it or use --exclude"
    )


def _has_moved(manifest: IndexManifest, root: str, old_path: Path, new_path: Path) -> bool:
    """Whether `new_path` contains every indexed file of the missing `old_path`, unchanged.

    An equal name alone is no evidence: `old_path` may be on an unmounted disk."""
    if old_path.name != new_path.name or old_path.exists():
        return False
    sources = {source.name: source for source in find_sources(root, new_path, manifest.settings.exclude)}
    return all(
        file.name in sources
        and _is_same_content(file, sources[file.name].compute_digest(manifest.settings.passage_tokens))
        for file in manifest.files
        if file.root == root
    )


def _is_same_content(file: IndexedFile, digest: str) -> bool:
    """Ignores the chunker version: rereading an unchanged document would invalidate tasks' `gold_ids`."""
    return file.digest.split("/")[:2] == digest.split("/")[:2]


def _omit_formerly_skipped_files(plan: list[PlannedFile], old: IndexManifest, updated_at: float) -> list[PlannedFile]:
    """Omit the files that the update at `updated_at` could not read, unless another file has changed.

    A recipe updates its index on every start, and does not resume if newly supported formats add passages."""
    indexed_files = [file for file, source in plan if not source]
    new_paths = [source.path for _, source in plan if source]
    if indexed_files != old.files or any(path.stat().st_mtime > updated_at for path in new_paths):
        return plan
    if new_paths:
        logger.warning(f"{len(new_paths):,} files that were skipped before stay unindexed, such as {new_paths[0]}")
    return [(file, None) for file in indexed_files]


def _plan_files(
    old: IndexManifest, roots: dict[str, str], settings: IndexSettings, added_paths: set[str]
) -> Iterator[PlannedFile]:
    old_files = {file.name: file for file in old.files}
    seen_paths = set()
    for root, root_path in roots.items():
        indexed_files = [file for file in old.files if file.root == root]
        sources = find_sources(root, Path(root_path), settings.exclude)
        if not sources:
            if root_path in added_paths:
                raise InputError(f"{root_path}: contains no document or passage table")
            logger.warning(f"{root_path} is missing or empty; its passages stay indexed until you pass --remove")
            yield from ((file, None) for file in indexed_files)
            continue
        unreadable_files = _find_unreadable_files(Path(root_path), indexed_files)
        # In path order, so that a temporary read error does not change the order of the passages.
        for file_path, entry in sorted(({source.path: source for source in sources} | unreadable_files).items()):
            if file_path in seen_paths:
                continue
            seen_paths.add(file_path)
            if isinstance(entry, IndexedFile):
                yield entry, None
                continue
            digest = entry.compute_digest(settings.passage_tokens)
            if (old_file := old_files.get(entry.name)) and _is_same_content(old_file, digest):
                yield replace(old_file, root=root), None
            else:
                yield IndexedFile(root, entry.name, entry.is_table, digest, first=0, count=0), entry


def _find_unreadable_files(root_path: Path, files: Sequence[IndexedFile]) -> dict[Path, IndexedFile]:
    """A permission or I/O error is no evidence that a file was deleted, so its passages stay indexed."""
    unreadable_files = {}
    for file in files:
        path = root_path / file.name.removeprefix(file.root).lstrip("/")
        try:
            if stat.S_ISREG(path.stat().st_mode):
                path.open("rb").close()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                unreadable_files[path] = file
    if unreadable_files:
        logger.warning(
            f"Cannot read {len(unreadable_files):,} indexed files, such as {min(unreadable_files)}; "
            "their passages stay indexed"
        )
    return unreadable_files


def _write_terms(directory: Path, old: IndexManifest, new: IndexManifest, plan: list[PlannedFile]) -> IndexManifest:
    """Write the next generation of the store beside the current one, and return `new` with its files filled in."""
    settings = new.settings
    unchanged_counts = {file.name: file.count for file, source in plan if not source}
    unchanged_total = sum(unchanged_counts.values())
    needs_rebuild = (
        not unchanged_counts
        or old.serials - unchanged_total > MAX_REMOVED_RATIO * unchanged_total
        or settings.language != old.settings.language
    )
    planned_files = [file for file, _ in plan]
    if not needs_rebuild and planned_files == old.files:
        return new.model_copy(update={"files": planned_files, "generation": old.generation, "serials": old.serials})

    new = new.model_copy(update={"generation": old.generation + 1})
    get_old_store = cache(lambda: PassageStore(directory, old))
    base_directory = None if needs_rebuild else directory / old.terms_directory_name
    next_serial = 0 if needs_rebuild else old.serials
    files = []
    with (
        write_atomically(directory / new.terms_directory_name) as temporary_directory,
        open_index_writer(temporary_directory, new, base_directory, next_serial) as writer,
        track_progress("index", None) as advance,
    ):
        if not needs_rebuild:
            for file in old.files:
                if file.name not in unchanged_counts:
                    writer.delete_file(file)
        for file, source in plan:
            if source or needs_rebuild:
                first_serial = writer.next_serial
                if source:
                    passages = source.read_passages(settings.passage_tokens)
                else:
                    passages = map(get_old_store().get_by_serial, range(file.first, file.first + file.count))
                for passage in passages:
                    writer.add_passage(passage)
                    advance()
                file = replace(file, first=first_serial, count=writer.next_serial - first_serial)
            if file.count:
                files.append(file)
        if not files:
            raise InputError(f"{', '.join(new.roots.values()) or directory}: no passages; an index cannot be empty")
    return new.model_copy(update={"files": files, "serials": writer.next_serial})


def _update_vectors(directory: Path, old: IndexManifest, new: IndexManifest) -> None:
    if old.settings.hybrid and old.vectors_file_name == new.vectors_file_name:
        return
    from searchtune.search.index.vectors import VectorStore, write_vectors

    is_reusable = old.settings.hybrid and old.embedding_fingerprint == new.embedding_fingerprint
    previous_vectors = VectorStore(directory, old) if is_reusable else None
    write_vectors(directory, PassageStore(directory, new), previous_vectors)


def _remove_stale_data(directory: Path, manifest: IndexManifest) -> None:
    current_names = {manifest.terms_directory_name}
    if manifest.settings.hybrid:
        current_names.add(manifest.vectors_file_name)
    for path in directory.iterdir():
        if _INDEX_DATA_NAME.fullmatch(path.name) and path.name.split(".")[0] not in current_names:
            remove_path(path)


def _log_changes(old: IndexManifest, new: IndexManifest) -> None:
    if not old.files:
        return
    old_digests = {file.name: file.digest for file in old.files}
    new_digests = {file.name: file.digest for file in new.files}
    added_count = len(new_digests.keys() - old_digests)
    changed_count = sum(old_digests[name] != new_digests[name] for name in old_digests.keys() & new_digests.keys())
    removed_count = len(old_digests.keys() - new_digests)
    logger.info(f"Files: {added_count:,} added, {changed_count:,} changed, {removed_count:,} removed")
