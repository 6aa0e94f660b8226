"""The `export` and `merge` commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import searchtune
from searchtune.cli.app import FLATTEN, ModelOption, app
from searchtune.settings.inference import AgentExportSettings
from searchtune.settings.merging import MergeSettings

NewDirectoryOption = Annotated[Path, Parameter(help="A new or empty directory.")]


@app.command(name="export", sort_key=8)
def run_export(
    *,
    model: ModelOption,
    out: NewDirectoryOption,
    settings: Annotated[AgentExportSettings, FLATTEN] = AgentExportSettings(),
) -> None:
    """Write a standalone model directory for serving, with any adapter merged in, and the agent's prompt and tools."""
    print(searchtune.export(model, out, **settings.dump_explicit()))


@app.command(name="merge", sort_key=8.5)
def run_merge(
    models: Annotated[list[str], Parameter(help="Two or more models or adapters of the same architecture.")],
    /,
    *,
    out: NewDirectoryOption,
    settings: Annotated[MergeSettings, FLATTEN] = MergeSettings(),
) -> None:
    """Merge models that were trained for different objectives, by weighted average or TIES."""
    print(searchtune.merge(models, out, **settings.dump_explicit()))
