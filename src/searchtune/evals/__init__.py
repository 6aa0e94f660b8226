"""Evaluation: the episode runner, suites, metrics and thresholds."""
