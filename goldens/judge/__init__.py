"""Compares a run with a golden, and gives a verdict and a culprit. It runs nothing."""
