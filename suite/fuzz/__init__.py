"""Fuzzers of the files that goldens reads."""
