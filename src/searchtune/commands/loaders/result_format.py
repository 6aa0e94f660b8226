"""Keeps the search result format of a resumed job."""

from pathlib import Path

from searchtune.settings.agent import AgentSettings
from searchtune.utils.run_directory import read_resumed_config


def load_result_format(output_directory: Path) -> AgentSettings:
    """Return defaults that select per-result windows if the job in `output_directory` has no `agent.call_tokens`."""
    defaults = AgentSettings()
    saved_config = read_resumed_config(output_directory)
    if saved_config and "call_tokens" not in saved_config.get("agent", {}):
        return AgentSettings(result_tokens=defaults.result_tokens)
    return defaults
