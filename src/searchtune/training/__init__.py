"""The trainer, and the SFT, reward model and RL loops that drive it."""
