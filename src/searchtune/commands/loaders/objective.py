"""Keeps the objective of an RL run that was started by a release without these settings."""

from pathlib import Path

from searchtune.settings.training import RlSettings
from searchtune.types import Row
from searchtune.utils.run_directory import read_resumed_config

IMPLIED_VALUES: Row = {
    "no_search_share": 0.0,
    "unanswerable_share": 0.0,
    "keep_best": False,
    "max_rollbacks": 0,
    "reward": {"evidence_weight": 0.0, "redundancy_weight": 0.0},
}
"""The behaviour of a run whose saved config lacks these keys."""


def inherit_objective(settings: RlSettings, output_directory: Path) -> RlSettings:
    """Fill the unset keys of `IMPLIED_VALUES` from the run in `output_directory`, if it is resumed."""
    if not (saved_config := read_resumed_config(output_directory)):
        return settings
    return RlSettings.parse(_fill_values(settings.dump_explicit(), saved_config, IMPLIED_VALUES))


def _fill_values(values: Row, saved_values: Row, implied_values: Row) -> Row:
    return values | {
        key: _fill_values(values.get(key, {}), saved_values.get(key, {}), implied)
        if isinstance(implied, dict)
        else values.get(key, saved_values.get(key, implied))
        for key, implied in implied_values.items()
    }
