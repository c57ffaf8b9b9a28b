"""Builds a case for a lane and runs it. `runner.py` is the way in."""
