"""The `goldens` command."""
