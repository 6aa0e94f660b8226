"""Readers for the layouts of public datasets, chat logs and other trainers' trajectories."""
