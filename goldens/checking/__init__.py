"""Checks one lane of a case against its golden."""
