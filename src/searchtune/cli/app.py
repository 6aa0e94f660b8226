"""The cyclopts application, and the option types that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

FLATTEN = Parameter(name="*")
"""Exposes the fields of a settings class as top-level flags."""
OUTPUT_DIRECTORY_HELP = "The output directory. Rerun the same command to resume."

ModelOption = Annotated[str, Parameter(help="A hub id, a model directory, a checkpoint or an earlier stage's --out.")]
AgentModelOption = Annotated[
    str, Parameter(help="A hub id, a model directory, an earlier stage's --out, or openai:NAME.")
]
TasksOption = Annotated[Path, Parameter(help="A task file: `question` or `messages`, and `answers` or `rubrics`.")]
SearchOption = Annotated[
    str, Parameter(help="An index directory, a provider (brave, searxng:URL, ...), module:object or FILE.toml.")
]
OutputDirectoryOption = Annotated[Path, Parameter(help=OUTPUT_DIRECTORY_HELP)]
OutputFileOption = Annotated[Path, Parameter(help="The output JSONL file. Rerun the same command to resume.")]

app = App(
    name="searchtune",
    help="Train an open language model into a search agent.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
