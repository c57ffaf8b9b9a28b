"""Finds a project's cases, and chooses among them."""
