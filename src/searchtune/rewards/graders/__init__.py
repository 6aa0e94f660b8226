"""Grading a response: answer matching, the LLM judge, rubrics and citations."""
