"""The `quickstart`, `run` and `compare` commands."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

import searchtune
from searchtune.cli.app import OUTPUT_DIRECTORY_HELP, OutputDirectoryOption, app
from searchtune.cli.output import print_comparison, print_dry_run, print_pilot, report_results
from searchtune.utils.errors import InputError

OverridesOption = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="KEY=VALUE, such as rl.steps=50. May be repeated.", show_default=False),
]


@app.command(name="quickstart", sort_key=0)
def run_quickstart(
    *,
    out: OutputDirectoryOption = Path("runs/quickstart"),
    seed: int = 0,
    full: Annotated[bool, Parameter(negative=(), help="Add a preference model and rubric tasks.")] = False,
    overrides: OverridesOption = (),
) -> None:
    """Train a small agent on a generated corpus. Needs no API key and no data."""
    summary = searchtune.quickstart(out, seed, _parse_overrides(overrides), full)
    report_results(summary, out)
    task_lines = (out / "world" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    question = json.loads(task_lines[1])["question"]
    arguments = ["ask", question, "--model", str(out / "rl"), "--search", str(out / "index")]
    program = [sys.executable, "-m", "searchtune"] if sys.argv[0].endswith(".py") else [sys.argv[0]]
    print(f"\nTry it:\n  {shlex.join([*program, *arguments])}")


@app.command(name="run", sort_key=1)
def run_recipe(
    recipe: Path,
    /,
    *,
    out: Annotated[Path | None, Parameter(help=OUTPUT_DIRECTORY_HELP)] = None,
    overrides: OverridesOption = (),
    dry_run: Annotated[
        bool, Parameter(negative=(), help="Validate the recipe, and estimate its calls, cost and memory.")
    ] = False,
    show_settings: Annotated[
        bool, Parameter(negative=(), help="With --dry-run: print every resolved setting, as a recipe.")
    ] = False,
    ranks: Annotated[
        int,
        Parameter(help="With --dry-run: the number of torchrun processes.", validator=validators.Number(gte=1)),
    ] = 1,
    pilot: Annotated[
        int | None,
        Parameter(
            help="Run every stage on this many items, in OUT-pilot, and project the full run's time and cost.",
            validator=validators.Number(gte=10),
        ),
    ] = None,
) -> None:
    """Run a recipe: index, questions, demonstrations, SFT, RL and evaluation. Finished stages are skipped."""
    if dry_run:
        print_dry_run(searchtune.dry_run(recipe, _parse_overrides(overrides), ranks), show_settings)
    elif show_settings:
        raise InputError("--show-settings needs --dry-run")
    elif out is None:
        raise InputError("--out is required unless --dry-run is set")
    elif pilot:
        print_pilot(searchtune.pilot(recipe, out, pilot, _parse_overrides(overrides)))
    else:
        report_results(searchtune.run(recipe, out, _parse_overrides(overrides)), out)


@app.command(name="compare", sort_key=1.5)
def run_comparison(
    recipe: Path,
    /,
    *,
    out: OutputDirectoryOption,
    vary: Annotated[
        tuple[str, ...],
        Parameter(help="KEY=A,B: one arm per value. Repeat it for every combination.", show_default=False),
    ] = (),
    seeds: Annotated[int | None, Parameter(help="Runs per arm. Unset: the recipe's `compare.seeds`, or 3.")] = None,
    store: Annotated[
        Path | None, Parameter(help="The stage cache directory, which comparisons may share. Unset: OUT/stages.")
    ] = None,
    overrides: OverridesOption = (),
) -> None:
    """Run a recipe with different settings and several seeds, and report paired differences from the first arm."""
    from searchtune.commands.compare.arms import parse_variations

    summary = searchtune.compare(recipe, out, parse_variations(vary), seeds, _parse_overrides(overrides), store)
    print_comparison(summary, out)


def _parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    from searchtune.commands.recipe.parsing import parse_override

    return dict(map(parse_override, assignments))
