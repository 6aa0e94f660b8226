"""The `preference train`, `preference score` and `preference serve` commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import searchtune
from searchtune.cli.app import FLATTEN, ModelOption, OutputDirectoryOption, OutputFileOption, app
from searchtune.report.text import format_agreement_lines
from searchtune.settings.preference import PreferenceSettings, ScoreSettings, ServeScoresSettings

PairsOption = Annotated[Path, Parameter(help="Rows of {prompt, a, b, label}, chosen and rejected, or arena votes.")]
PreferenceModelOption = Annotated[str, Parameter(help="The --out of `preference train`.")]

preference_commands = App(
    name="preference", help="Train and use the preference model, which scores the quality of a reply."
)
app.command(preference_commands)


@preference_commands.command(name="train")
def train_preference(
    *,
    model: ModelOption,
    pairs: PairsOption,
    out: OutputDirectoryOption,
    eval_pairs: Annotated[Path | None, Parameter(help="Held-out pairs. Unset: see --holdout.")] = None,
    settings: Annotated[PreferenceSettings, FLATTEN] = PreferenceSettings(),
) -> None:
    """Train a language model with a value head on labeled pairs."""
    summary = searchtune.train_preference(model, pairs, out, eval_pairs, **settings.dump_explicit())
    print(*format_agreement_lines(summary["held_out"]), out / "model", sep="\n")


@preference_commands.command(name="score")
def score_pairs(
    *,
    model: PreferenceModelOption,
    pairs: PairsOption,
    out: OutputFileOption,
    settings: Annotated[ScoreSettings, FLATTEN] = ScoreSettings(),
) -> None:
    """Add `p`, the probability that `a` is preferred, to each pair."""
    summary = searchtune.score_pairs(model, pairs, out, **settings.dump_explicit())
    counts = f"{summary['scored']:,} scored, {summary['too_long']:,} too long"
    print(counts, *format_agreement_lines(summary["agreement"]), sep="\n")


@preference_commands.command(name="serve")
def serve_preference(
    *, model: PreferenceModelOption, settings: Annotated[ServeScoresSettings, FLATTEN] = ServeScoresSettings()
) -> None:
    """Serve a preference model, for `rl --preference-model http://HOST:PORT`."""
    searchtune.serve_preference(model, **settings.dump_explicit())
