"""Saves and restores what a run changes: the model, its inputs and the process's settings."""
