"""How often goldens raises a false alarm or misses a bug."""
