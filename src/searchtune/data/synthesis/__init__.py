"""Generating questions from passages: a rule-based writer, an LLM writer, and the checks that both must pass."""
