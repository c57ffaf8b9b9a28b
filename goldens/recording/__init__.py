"""Makes, refreshes and calibrates a golden."""
