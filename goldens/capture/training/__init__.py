"""Watches a user's training loop from outside, through torch's global hooks."""
