"""The tool loop that demonstrations, training and evaluation all run."""
