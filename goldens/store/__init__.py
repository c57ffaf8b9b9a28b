"""The golden file."""
