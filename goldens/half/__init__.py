"""Judges half precision segment by segment."""
