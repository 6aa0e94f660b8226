"""Helpers for running the shipped recipes on the `toy` fixture."""

from tests.support.paths import ROOT

RECIPES = ROOT / "recipes"


def get_toy_overrides(toy):
    """Return the overrides that point a recipe at the model and data of `toy`."""
    return {
        "model": toy.base,
        "data.passages": toy.index.parent / "passages.jsonl",
        "data.train": toy.tasks,
        "data.test": toy.tasks,
    }


def build_set_flags(overrides):
    return [argument for key, value in overrides.items() for argument in ("--set", f"{key}={value}")]
