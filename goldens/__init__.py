"""Golden-output regression tests for PyTorch."""

from goldens.errors import GoldenError, Unavailable

__all__ = ["GoldenError", "Unavailable"]
