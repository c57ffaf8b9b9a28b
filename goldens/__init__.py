"""Golden-output regression tests for PyTorch."""

from goldens.base.errors import GoldenError, Unavailable
from goldens.harness.golden_case import GoldenCase
from goldens.spec.case import Case
from goldens.timing.ratio import time_ratio
from goldens.workflows.checking import check
from goldens.workflows.recording import record

__all__ = ["Case", "GoldenCase", "GoldenError", "Unavailable", "check", "record", "time_ratio"]
