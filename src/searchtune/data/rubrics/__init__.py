"""Generating rubric tasks from prompts."""
