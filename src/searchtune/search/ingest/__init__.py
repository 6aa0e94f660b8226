"""Converts documents and tables to passages."""
