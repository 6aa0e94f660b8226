"""Converts an HTML tree, the intermediate form of all rich formats, to sections."""
