"""Scoring how far a response is supported by the passages that its episode was shown."""
