"""A golden in words, and what changed between two."""
