"""Follows a run from module to module, and from operation to operation."""
