"""The `data` subcommands: `import`, `mix`, `label`, `synth`, `formats`, `demos`, `rubrics` and `pairs`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import searchtune
from searchtune.cli.app import FLATTEN, OutputFileOption, SearchOption, TasksOption, app
from searchtune.cli.output import print_counts, print_funnels, print_spending, sanitize_text
from searchtune.settings.demos import DemoSettings
from searchtune.settings.grading import PairSettings
from searchtune.settings.importing import ImportSettings, MixSettings
from searchtune.settings.labelling import LabelSettings
from searchtune.settings.rubrics import RubricSettings
from searchtune.settings.synthesis import FormatCommandSettings, SynthCommandSettings
from searchtune.types import Row
from searchtune.utils.errors import RunError
from searchtune.utils.funnel import Funnel, format_titled_funnel

NewFileOption = Annotated[Path, Parameter(help="The output JSONL file. A file with other content is never replaced.")]

data_commands = App(name="data", help="Prepare training data.")
app.command(data_commands)


@data_commands.command(name="import")
def import_dataset(
    source: Annotated[str, Parameter(help="A file, or a hub dataset: ORG/NAME[:CONFIG[:SPLIT]].")],
    /,
    *,
    out: NewFileOption,
    corpus: Annotated[Path | None, Parameter(help="Also write the tasks' passages to this file, for `index`.")] = None,
    settings: Annotated[ImportSettings, FLATTEN] = ImportSettings(),
) -> None:
    """Convert questions, chat logs, trajectories or passages. Published formats need no flags."""
    summary = searchtune.import_data(source, out, corpus, **settings.dump_explicit())
    _print_written_rows(summary, out)
    if corpus:
        print(sanitize_text(f"Wrote {summary['passages']:,} passages to {corpus}"))


@data_commands.command(name="mix")
def mix_datasets(
    *sources: Annotated[str, Parameter(help="Files or hub datasets, or a TOML recipe that lists them.")],
    out: NewFileOption,
    weights: Annotated[
        tuple[float, ...],
        Parameter(help="One per set, in order. Unset: use every row.", consume_multiple=True, show_default=False),
    ] = (),
    settings: Annotated[MixSettings, FLATTEN] = MixSettings(),
) -> None:
    """Mix tasks or conversations by weight, dropping low-quality rows, duplicates and evaluation questions."""
    summary = searchtune.mix(sources, out, weights, **settings.dump_explicit())
    for name, funnel in summary["sets"].items():
        fraction = funnel["kept"] / summary["funnel"]["kept"]
        print(sanitize_text(f"{name}: {funnel['kept']:,} of {funnel['entered']:,}, {fraction:.1%} of the mix"))
    _print_written_rows(summary, out)
    if "spending" in summary:
        print_spending(summary)


@data_commands.command(name="label")
def label_questions(
    questions: Annotated[Path, Parameter(help="A text file with one question per line, a table or a chat log.")],
    /,
    *,
    search: SearchOption,
    out: OutputFileOption,
    settings: Annotated[LabelSettings, FLATTEN] = LabelSettings(),
) -> None:
    """Have a strong --model research real questions, and write their answers, key points and `gold_ids`."""
    summary = searchtune.label(questions, search, out, **settings.dump_explicit())
    print_funnels(summary, point_funnel="Key points", funnel="Questions")
    funnel = summary["funnel"]
    print(sanitize_text(f"Wrote {funnel['kept']:,} tasks, {summary['unanswerable']:,} of them unanswerable, to {out}"))
    if funnel["dropped"]:
        print(sanitize_text(f"Dropped questions, with reasons: {summary['dropped_file']}"))


@data_commands.command(name="synth")
def synthesize_questions(
    *,
    search: SearchOption,
    out: Annotated[Path, Parameter(help="The JSONL file of training tasks. Rerun the same command to resume.")],
    test_out: Annotated[Path | None, Parameter(help="The JSONL file of test tasks. Unset: NAME.test.jsonl.")] = None,
    settings: Annotated[SynthCommandSettings, FLATTEN] = SynthCommandSettings(),
) -> None:
    """Generate verified questions about your passages. Needs no API key unless you set --writer or --solvers."""
    summary = searchtune.synth(search, out, test_out, **settings.dump_explicit())
    for kind, funnel in summary["funnels"].items():
        print(format_titled_funnel(f"{kind.replace('_', '-').capitalize()} attempts", funnel))
    print_spending(summary)
    if not summary["files"]:
        raise RunError("no question passed the checks, so nothing was written")
    kind_counts = ", ".join(f"{count:,} {kind.replace('_', '-')}" for kind, count in summary["kinds"].items())
    print(f"Questions: {kind_counts}; {summary['formats']:,} with a format request")
    for path, count in summary["files"].items():
        print(sanitize_text(f"{count:,} in {path}"))


@data_commands.command(name="formats")
def add_format_requests(
    *,
    tasks: TasksOption,
    out: Annotated[Path, Parameter(help="The output JSONL file. It contains every task, changed or not.")],
    settings: Annotated[FormatCommandSettings, FLATTEN] = FormatCommandSettings(),
) -> None:
    """Add a format request, and the rubrics that check it, to a fraction of the tasks."""
    funnel = Funnel.from_row(searchtune.formats(tasks, out, **settings.dump_explicit()))
    print(f"{funnel.accepted_count:,} of {funnel.input_count:,} tasks got a format request")
    for reason, count in funnel.drop_counts.items():
        print(f"{count:,} are unchanged: {reason}")


@data_commands.command(name="demos")
def generate_demonstrations(
    *, tasks: TasksOption, search: SearchOption, out: Path, settings: Annotated[DemoSettings, FLATTEN] = DemoSettings()
) -> None:
    """Generate SFT conversations, including guardrails, with a teacher --model or from the tasks' `gold_ids`."""
    print_funnels(searchtune.demos(tasks, search, out, **settings.dump_explicit()), funnel="Tasks")


@data_commands.command(name="rubrics")
def generate_rubrics(
    file: Path,
    /,
    *,
    out: OutputFileOption,
    search: Annotated[
        str | None, Parameter(help="The documents that the writer and the policy search. Unset: they see none.")
    ] = None,
    settings: Annotated[RubricSettings, FLATTEN] = RubricSettings(),
) -> None:
    """Generate rubrics for prompts or conversations, and keep the tasks that a model sometimes passes."""
    summary = searchtune.rubrics(file, out, search, **settings.dump_explicit())
    print_funnels(summary, rubric_funnel="Rubrics", funnel="Prompts")


@data_commands.command(name="pairs")
def convert_pairs(
    file: Path, /, *, out: OutputFileOption, settings: Annotated[PairSettings, FLATTEN] = PairSettings()
) -> None:
    """Convert preference pairs or votes, and keep those on which several models agree with the label."""
    print_counts(searchtune.pairs(file, out, **settings.dump_explicit()))


def _print_written_rows(summary: Row, output_file: Path) -> None:
    lines = Funnel.from_row(summary["funnel"]).format_lines()
    print(sanitize_text("\n".join([*lines, f"Wrote {summary['funnel']['kept']:,} {summary['kind']} to {output_file}"])))
