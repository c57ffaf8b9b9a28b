"""Golden-output regression tests for PyTorch."""

from goldens.adapter import GoldenCase
from goldens.case import Case
from goldens.checking import check
from goldens.errors import GoldenError, Unavailable
from goldens.recording import record
from goldens.timing.ratio import time_ratio

__all__ = ["Case", "GoldenCase", "GoldenError", "Unavailable", "check", "record", "time_ratio"]
