"""Loading, running, saving and calling language models."""
