"""Runs cases as tests: the TestCase, discovery, fixtures, worker processes and the pytest plugin."""
