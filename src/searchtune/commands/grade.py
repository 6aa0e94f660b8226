"""The `grade` command: grades the responses in a file."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from searchtune.commands.loaders.grading import build_grading_pipeline
from searchtune.commands.output_file import OutputFile, get_ledger_path
from searchtune.data.tasks import parse_task, parse_text_list
from searchtune.rewards.graders.citations import RetrievedSources
from searchtune.rewards.graders.exact_match import Grader
from searchtune.rewards.graders.grading import check_judge_responded
from searchtune.settings.grading import GradeSettings
from searchtune.types import Grade, Row, SupportResult, Task, serialize_support
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.logging import run_with_progress
from searchtune.utils.readers.formats import read_rows
from searchtune.utils.readers.rows import coerce_text, pop_field

MAX_PASSAGES = 1000
_NO_CLAIM = SupportResult(1.0, [], None, None)


class _GradingCase(NamedTuple):
    row: Row
    task: Task
    response: str
    sources: RetrievedSources | None


def grade(file: PathLike, out: PathLike, grader: Grader | str | None = None, **settings: Any) -> Row:
    """Write each row of `file` with its verdict to `out`, and return the counts. See `GradeSettings`."""
    if isinstance(grader, str):
        settings["grader"] = grader
        grader = None
    grade_settings = GradeSettings.parse(settings)
    runtime = grade_settings.runtime
    cases = list(read_rows(Path(file), _parse_case))
    if not cases:
        raise InputError(f"{file}: no rows")
    grading = build_grading_pipeline(
        grade_settings, get_ledger_path(out), training=False, runtime=runtime, grader=grader
    )
    grading.check_tasks((case.task for case in cases), file)
    output = OutputFile(out, ["grade", [case.row for case in cases], grading.name])

    async def grade_case(case: _GradingCase) -> Row:
        verdict = await grading.grade_text(case.task, case.response, case.sources)
        if grading.support_scorer and not verdict.support and verdict.judged is not False:
            verdict = replace(verdict, support=_NO_CLAIM)
        return verdict.to_row()

    with output.acquire_lock():
        verdicts = run_with_progress("grade", grade_case, cases, runtime.get_concurrency())
        output.write_rows(
            case.row | _get_output_fields(case, verdict) for case, verdict in zip(cases, verdicts, strict=True)
        )
    check_judge_responded(verdicts)
    counts = Counter(verdict["grade"] for verdict in verdicts)
    return {"counts": {str(grade): counts[grade] for grade in Grade}, "spending": grading.get_spending()}


def _parse_case(row: Row) -> _GradingCase:
    if not any(key.strip().lower() == "response" for key in row):
        raise InputError(f"a row needs a `response`; this row's fields are: {', '.join(row)}")
    task_fields = dict(row)
    response = pop_field(task_fields, "response")
    sources = _pop_sources(task_fields)
    task = parse_task(task_fields, allow_unlabelled=sources is not None and sources.passages is not None)
    return _GradingCase(row, task, "" if response is None else coerce_text(response, "response"), sources)


def _pop_sources(row: Row) -> RetrievedSources | None:
    result_ids, passages = (_pop_text_list(row, name) for name in ("result_ids", "passages"))
    if passages is None:
        return None if result_ids is None else RetrievedSources(result_ids)
    if len(passages) > MAX_PASSAGES:
        raise InputError(f"`passages` has {len(passages):,} items; the limit is {MAX_PASSAGES:,}")
    if result_ids and len(result_ids) != len(passages):
        raise InputError(f"`result_ids` has {len(result_ids)} items, but `passages` has {len(passages)}")
    return RetrievedSources.from_passages(passages, result_ids or ())


def _pop_text_list(row: Row, name: str) -> list[str] | None:
    """Return None if the field is absent. Empty items are kept, since an item's index is its rank."""
    is_empty_list = row.get(name) == []
    value = pop_field(row, name)
    if not value:
        return [] if is_empty_list else None
    return [coerce_text(item, name) for item in value] if isinstance(value, list) else parse_text_list(value, name)


def _get_output_fields(case: _GradingCase, verdict: Row) -> Row:
    """Results go under `rubric_results`, so that the input row's `rubrics` are preserved."""
    fields = {"grade": verdict["grade"], "reason": verdict["reason"]}
    if verdict["rubrics"]:
        fields["rubric_results"] = verdict["rubrics"]
    if case.sources and case.sources.passages is not None:
        fields |= {name: verdict[name] for name in serialize_support(None)}
    return fields
