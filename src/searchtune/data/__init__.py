"""Reading, filtering and generating training data: tasks, conversations and preference pairs."""
