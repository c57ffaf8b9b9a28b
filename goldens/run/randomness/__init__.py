"""Makes random draws the same on every device and in every release."""
