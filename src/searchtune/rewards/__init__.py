"""Grading responses, and computing rewards and advantages for a group of rollouts."""
