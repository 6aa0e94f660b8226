"""Chat templates: rendering messages to token ids, and parsing tool calls and reasoning."""
