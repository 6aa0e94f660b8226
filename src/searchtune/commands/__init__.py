"""Python functions for every command, and the recipes that chain them."""
