"""The `data import` command: converts a file or Hub dataset to searchtune's JSONL layout."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from searchtune.commands.output_file import validate_jsonl_path
from searchtune.data.conversations import serialize_conversation
from searchtune.data.importers.sources import DatasetReader, resolve_source_path
from searchtune.data.pairs import read_pairs, serialize_pair
from searchtune.data.tasks import serialize_task
from searchtune.search.ingest.passages import serialize_passage
from searchtune.settings.importing import DatasetKind, ImportSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, write_new_rows
from searchtune.utils.funnel import Funnel


def import_data(source: PathLike, out: PathLike, corpus: PathLike | None = None, **settings: Any) -> Row:
    """Write a file or Hub dataset to `out` in searchtune's layout, and the passages embedded in its tasks to `corpus`.

    Returns the `kind` of rows, their `funnel`, and the number of `passages`. See `ImportSettings`.
    """
    import_settings = ImportSettings.parse(settings)
    output_file = validate_jsonl_path(out)
    corpus_file = validate_jsonl_path(corpus) if corpus else None
    if corpus_file and corpus_file.resolve() == output_file.resolve():
        raise InputError(f"{out}: --out and --corpus must be two files")
    reader = DatasetReader(resolve_source_path(source), import_settings, with_passages=bool(corpus))
    kind = import_settings.kind or reader.detect_kind()
    if corpus and kind != "tasks":
        raise InputError(f"{source}: holds {kind}, and --corpus is for the passages that come with tasks")
    funnel = Funnel()

    def iter_output_rows() -> Iterator[Row]:
        for row in islice(_convert_rows(reader, kind, import_settings), import_settings.limit):
            funnel.record_accepted()
            yield row
        funnel.drop_counts = reader.funnel.drop_counts
        if not funnel.accepted_count:
            drop_summary = "".join(f"; {count:,} {reason}" for reason, count in funnel.drop_counts.items())
            raise InputError(f"{source}: no {kind}{drop_summary}")

    def iter_corpus_rows() -> Iterator[Row]:
        # A generator, because `reader.passages` is complete only after the tasks are written.
        if not reader.passages:
            raise InputError(f"{source}: has no passages for --corpus; name their column with --columns.text")
        yield from map(serialize_passage, reader.passages.values())

    rows_by_file: dict[Path, Iterable[Row]] = {output_file: iter_output_rows()}
    if corpus_file:
        rows_by_file[corpus_file] = iter_corpus_rows()
    write_new_rows(rows_by_file)
    return {"kind": kind, "funnel": funnel.to_row(), "passages": len(reader.passages)}


def add_origin(row: Row, command: str, source: str) -> Row:
    """Return `row` with provenance in `origin`. An existing `origin` is nested under `before`."""
    origin: Row = {"command": command, "files": [source]}
    if "origin" in row:
        origin["before"] = row["origin"]
    return row | {"origin": origin}


def _convert_rows(reader: DatasetReader, kind: DatasetKind, settings: ImportSettings) -> Iterable[Row]:
    rows: Iterable[Row]
    if kind == "passages":
        return map(serialize_passage, reader.iter_passages())
    if kind == "pairs":
        rows = map(serialize_pair, read_pairs(reader.path, require_labels=False, encoding=settings.encoding))
    elif kind == "tasks":
        rows = map(serialize_task, reader.iter_tasks())
    else:
        rows = map(serialize_conversation, reader.iter_conversations())
        if not settings.thinking:
            rows = map(_strip_reasoning, rows)
    return (add_origin(row, "data import", reader.name) for row in rows)


def _strip_reasoning(row: Row) -> Row:
    messages = [
        {key: value for key, value in message.items() if key != "reasoning_content"} for message in row["messages"]
    ]
    return row | {"messages": messages}
