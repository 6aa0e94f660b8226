"""The `sft` and `rl` commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import searchtune
from searchtune.cli.app import FLATTEN, ModelOption, OutputDirectoryOption, SearchOption, TasksOption, app
from searchtune.settings.training import RlSettings, SftSettings


@app.command(name="sft", sort_key=4)
def run_sft(
    *,
    model: ModelOption,
    data: Annotated[Path, Parameter(help="A JSONL file of conversations: `messages`.")],
    out: OutputDirectoryOption,
    settings: Annotated[SftSettings, FLATTEN] = SftSettings(),
) -> None:
    """Fine-tune on conversations."""
    print(searchtune.sft(model, data, out, **settings.dump_explicit()))


@app.command(name="rl", sort_key=5)
def run_rl(
    *,
    model: ModelOption,
    tasks: TasksOption,
    search: SearchOption,
    out: OutputDirectoryOption,
    eval_tasks: Annotated[Path | None, Parameter(help="Held-out tasks. Unset: see --holdout.")] = None,
    settings: Annotated[RlSettings, FLATTEN] = RlSettings(),
) -> None:
    """Train with GRPO on tasks that have answers or rubrics."""
    print(searchtune.rl(model, tasks, search, out, eval_tasks, **settings.dump_explicit()))
