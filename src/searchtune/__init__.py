"""Train an open language model into a search agent. Every command is exported as a function."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from searchtune.agent.tools.base import InvalidCallError
    from searchtune.commands.ask import ask
    from searchtune.commands.compare.run import compare
    from searchtune.commands.demos import demos
    from searchtune.commands.evaluate import evaluate
    from searchtune.commands.export import export
    from searchtune.commands.grade import grade
    from searchtune.commands.import_data import import_data
    from searchtune.commands.index import index, recall, retrieve
    from searchtune.commands.label import label
    from searchtune.commands.merge import merge
    from searchtune.commands.mix import mix, trained_on
    from searchtune.commands.pairs import pairs
    from searchtune.commands.preference import score_pairs, serve_preference, train_preference
    from searchtune.commands.recipe.dry_run import dry_run
    from searchtune.commands.recipe.pilot import pilot
    from searchtune.commands.recipe.quickstart import quickstart
    from searchtune.commands.recipe.run import run
    from searchtune.commands.rescore import rescore
    from searchtune.commands.rl import rl
    from searchtune.commands.rubrics import rubrics
    from searchtune.commands.serve import serve_agent
    from searchtune.commands.sft import sft
    from searchtune.commands.synth import formats, synth
    from searchtune.report.page import write_report
    from searchtune.types import Grade, Group, SearchResult, Task, Trajectory, Verdict
    from searchtune.utils.errors import InputError, RunError

__all__ = [
    "Grade",
    "Group",
    "InputError",
    "InvalidCallError",
    "RunError",
    "SearchResult",
    "Task",
    "Trajectory",
    "Verdict",
    "ask",
    "compare",
    "demos",
    "dry_run",
    "evaluate",
    "export",
    "formats",
    "grade",
    "import_data",
    "index",
    "label",
    "merge",
    "mix",
    "pairs",
    "pilot",
    "quickstart",
    "recall",
    "rescore",
    "retrieve",
    "rl",
    "rubrics",
    "run",
    "score_pairs",
    "serve_agent",
    "serve_preference",
    "sft",
    "synth",
    "train_preference",
    "trained_on",
    "write_report",
]
_EXPORTS_BY_MODULE = {
    "agent.tools.base": ("InvalidCallError",),
    "commands.compare.run": ("compare",),
    "commands.index": ("index", "recall", "retrieve"),
    "commands.mix": ("mix", "trained_on"),
    "commands.preference": ("score_pairs", "serve_preference", "train_preference"),
    "commands.recipe.dry_run": ("dry_run",),
    "commands.recipe.pilot": ("pilot",),
    "commands.recipe.quickstart": ("quickstart",),
    "commands.recipe.run": ("run",),
    "commands.serve": ("serve_agent",),
    "commands.synth": ("formats", "synth"),
    "report.page": ("write_report",),
    "types": ("Grade", "Group", "SearchResult", "Task", "Trajectory", "Verdict"),
    "utils.errors": ("InputError", "RunError"),
}
"""Any other export `name` is defined in `searchtune.commands.<name>`."""


def __getattr__(name: str) -> Any:
    """Import lazily, so that a command loads only its dependencies."""
    if name in __all__:
        module = next((module for module, names in _EXPORTS_BY_MODULE.items() if name in names), f"commands.{name}")
        return getattr(import_module(f"searchtune.{module}"), name)
    raise AttributeError(f"module 'searchtune' has no attribute {name!r}")
