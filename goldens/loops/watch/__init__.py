"""Watches a user's training loop from outside."""
