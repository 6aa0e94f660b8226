"""Reinforcement learning with GRPO. Start at `Grpo.train` in `grpo.py`, which calls the other modules."""
