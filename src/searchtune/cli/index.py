"""The `index` and `search` commands."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import searchtune
from searchtune.cli.app import FLATTEN, SearchOption, app
from searchtune.cli.output import sanitize_text
from searchtune.settings.agent import SearchSettings
from searchtune.settings.index import IndexSettings
from searchtune.types import Row, SearchResult
from searchtune.utils.errors import InputError

RECALL_LABELS = {
    "gold": "Gold passages found",
    "all_gold": "Every gold passage found",
    "answer": "Answer in a passage",
    "answer_shown": "Answer in the excerpt",
    "key_terms": "Key terms in passages",
    "key_terms_shown": "Key terms in excerpts",
}


@app.command(name="index", sort_key=2)
def run_index(
    *paths: Annotated[Path, Parameter(help="Files or directories to add. With none, the index is only updated.")],
    out: Annotated[Path, Parameter(help="The index directory. Its existing contents are retained.")],
    remove: Annotated[tuple[Path, ...], Parameter(help="Remove a previously added path.", show_default=False)] = (),
    only: Annotated[bool, Parameter(negative=(), help="Discard all previous paths and settings.")] = False,
    settings: Annotated[IndexSettings, FLATTEN] = IndexSettings(),
) -> None:
    """Index Markdown, text, HTML, PDF, Word, PowerPoint, notebooks and passage tables. Run it again to update."""
    searchtune.index(paths, out, remove, only, **settings.dump_explicit())


@app.command(name="search", sort_key=3)
def run_search(
    query: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    search: SearchOption,
    evaluate: Annotated[
        Path | None, Parameter(help="Instead of a query: report recall on tasks with `gold_ids` or `answers`.")
    ] = None,
    as_json: Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")] = False,
    settings: Annotated[SearchSettings, FLATTEN] = SearchSettings(),
) -> None:
    """Run a query as the agent would, or measure retrieval recall."""
    if query is not None and not evaluate:
        results = searchtune.retrieve(query, search, **settings.dump_explicit())
        print(json.dumps(list(map(vars, results))) if as_json else sanitize_text(_format_results(results)))
    elif query is None and evaluate:
        summary = searchtune.recall(evaluate, search, **settings.dump_explicit())
        print(json.dumps(summary) if as_json else sanitize_text(_format_recall(summary)))
    else:
        raise InputError("pass either a query or --evaluate TASKS")


def _format_results(results: Sequence[SearchResult]) -> str:
    entries = (
        f"{rank}. {result.title} [{result.url or result.id}, {result.score:.2f}]\n   {' '.join(result.text.split())}"
        for rank, result in enumerate(results, 1)
    )
    return "\n".join(entries) or "No results."


def _format_recall(summary: Row) -> str:
    cutoffs = next(iter(summary["measures"].values()))["at"]
    header = f"{'One search per question':<26}{'Tasks':>7}" + "".join(f"{'top ' + cutoff:>9}" for cutoff in cutoffs)
    lines = [summary["search"], "", header]
    for name, metric in summary["measures"].items():
        low, high = list(metric["intervals"].values())[-1]
        recalls = "".join(f"{recall:>9.1%}" for recall in metric["at"].values())
        lines.append(f"{RECALL_LABELS[name]:<26}{metric['tasks']:>7,}{recalls} ({low:.0%} to {high:.0%})")
    if key_terms := summary["measures"].get("key_terms"):
        lines += [
            "",
            f"{key_terms['tasks']:,} answers are sentences, which literal matching cannot judge. They are scored by "
            "their gold passages, if any, and by the share of their key terms that the results contain.",
        ]
    if summary["left_out"]:
        lines += ["", f"Skipped {summary['left_out']:,} of {summary['tasks']:,} tasks, which have no gold evidence."]
    if summary["missed"]:
        lines += ["", f"No evidence was retrieved for {summary['missed']:,} tasks, such as:"]
        lines += [f"  {miss['id']}: {' '.join(miss['question'].split())[:100]}" for miss in summary["misses"][:5]]
    return "\n".join(lines)
