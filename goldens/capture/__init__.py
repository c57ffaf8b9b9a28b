"""Runs a case and hands back its tensors."""
