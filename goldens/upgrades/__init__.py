"""Says whether the numbers changed, even when the structure did."""
