"""`check` and `record`, for every kind of case."""
