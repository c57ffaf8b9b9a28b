"""The programs behind docs/figures.md. Run each with `python -m` from the repository's root."""
