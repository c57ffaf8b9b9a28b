"""Helpers that know nothing of goldens: errors, private torch names and wording."""
