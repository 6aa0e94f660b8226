"""Loads the stages of a run directory, or a single stage directory, whether finished, running or not started."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from searchtune.report.logs import LogReader
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, check_format_version
from searchtune.utils.run_directory import CONFIG_FILE, FORMAT_VERSION, read_config

STAGE_TITLES = {
    "sft": "Supervised warm-up",
    "preference": "Preference model",
    "rl": "Reinforcement learning",
    "eval": "Evaluation",
}
_ROLLOUT_FIELDS = {
    "rl": {"step", "group", "base", "reward"},
    "eval": {"model", "weights", "tasks", "tasks_key", "suite", "grade", "answer_grade", "messages"},
}


@dataclass
class ReportStage:
    kind: str
    directory: Path
    config: Row
    """Empty until the stage has started."""
    run_name: str
    """Empty unless the report covers several runs."""
    run_index: int

    @property
    def title(self) -> str:
        return self.prefix_run_name(STAGE_TITLES[self.kind])

    def prefix_run_name(self, text: str) -> str:
        return f"{self.run_name}: {text}" if self.run_name else text

    @cached_property
    def metrics(self) -> list[Row]:
        rows = [line.header for line in LogReader(self.directory / "metrics.jsonl", {"step"})]
        # Without a preference model, the logged score is the constant 1.
        return rows if self.has_preference_model else [row | {"preference": None} for row in rows]

    @property
    def has_preference_model(self) -> bool:
        return bool(self.config.get("fingerprints", {}).get("preference_model"))

    @cached_property
    def rollouts(self) -> LogReader:
        required_fields = _ROLLOUT_FIELDS.get(self.kind, set()) | {"task_id", "budget", "stop_reason", "calls"}
        return LogReader(self.directory / "rollouts.jsonl", required_fields)

    @cached_property
    def summary(self) -> Row:
        path = self.directory / "summary.json"
        if not path.exists():
            return {}
        try:
            summary = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: not a summary ({error}); run the stage again to rewrite it") from None
        check_format_version(path, summary, FORMAT_VERSION)
        return summary

    @property
    def candidate_model(self) -> str:
        """The last evaluated model that is not the baseline. A summary written by 0.1 does not name it."""
        if "candidate" in self.summary:
            return str(self.summary["candidate"])
        names = [result["name"] for result in self.summary["results"]]
        candidates = [name for name in names if name != self.config.get("baseline")]
        return str((candidates or names)[-1])

    @cached_property
    def rag_comparison_budgets(self) -> dict[str, int]:
        """The budget of the agent that each RAG baseline is compared with, by the baseline's name."""
        results = [result for result in self.summary.get("results", []) if result["main"]]
        budgets = {result["name"]: result["budget"] for result in results}
        return {result["name"]: budgets[result["rag_of"]] for result in results if result.get("rag_of")}

    @property
    def last_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def is_finished(self) -> bool:
        if self.kind != "eval":
            return bool(self.last_step >= self.config.get("steps", 1))
        # An evaluation resumed with more models or budgets still has its previous summary.
        summarized = {result[name] for result in self.summary.get("results", []) for name in ("name", "budget")}
        return bool(summarized) and summarized >= {*self.config["models"], *self.config["budgets"]}

    @property
    def status(self) -> str:
        if not self.config:
            return "not begun"
        if self.kind != "eval":
            return f"{self.last_step:,} of {self.config.get('steps', 0):,} steps"
        if self.is_finished:
            return "finished"
        return "unfinished, with its earlier results" if self.summary else "unfinished"

    @property
    def config_text(self) -> str:
        return (self.directory / CONFIG_FILE).read_text(encoding="utf-8-sig")


def read_stages(directories: Sequence[PathLike]) -> tuple[list[str], list[ReportStage]]:
    """Return a display name per directory, and the stages of all of them."""
    paths = list(dict.fromkeys(Path(directory).resolve() for directory in directories))
    names = [_get_unique_name(path, [other for other in paths if other.name == path.name]) for path in paths]
    stages = []
    for run_index, (name, path) in enumerate(zip(names, paths, strict=True)):
        config = read_config(path) if (path / CONFIG_FILE).is_file() else {}
        run_name = name if len(paths) > 1 else ""
        if config.get("stage") in STAGE_TITLES:
            stages.append(ReportStage(config["stage"], path, config, run_name, run_index))
        elif config.get("stage") == "run":
            has_pairs = config.get("data", {}).get("pairs") or config.get("world", {}).get("full")
            for kind in STAGE_TITLES:
                stage_config = read_config(path / kind) if (path / kind / CONFIG_FILE).exists() else {}
                if stage_config or kind != "preference" or has_pairs:
                    stages.append(ReportStage(kind, path / kind, stage_config, run_name, run_index))
        else:
            raise InputError(f"{path}: not the --out of a run, or of its stages ({', '.join(STAGE_TITLES)})")
    return names, stages


def _get_unique_name(path: Path, same_name_paths: Sequence[Path]) -> str:
    return str(path.relative_to(os.path.commonpath(same_name_paths))) if len(same_name_paths) > 1 else path.name
