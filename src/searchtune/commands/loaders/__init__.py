"""Builds agents, search backends, graders, preference models and task sets from settings."""
