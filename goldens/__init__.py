"""Golden-output regression tests for PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.5.0"
__all__ = [
    "Case",
    "GoldenCase",
    "GoldenError",
    "TrainingCase",
    "Unavailable",
    "assert_matches",
    "check",
    "compare",
    "dump",
    "record",
    "time_ratio",
]

# Each name is imported when it is first used, so that `goldens --help` does not wait for torch.
_MODULES = {
    "Case": "goldens.spec.case",
    "GoldenCase": "goldens.harness.cases.golden_case",
    "GoldenError": "goldens.base.errors",
    "TrainingCase": "goldens.harness.cases.training_case",
    "Unavailable": "goldens.base.errors",
    "assert_matches": "goldens.kernels.assertion",
    "check": "goldens.verbs.check",
    "compare": "goldens.foreign.api",
    "dump": "goldens.foreign.api",
    "record": "goldens.verbs.record",
    "time_ratio": "goldens.timing.ratio",
}

if TYPE_CHECKING:
    from goldens.base.errors import GoldenError, Unavailable
    from goldens.foreign.api import compare, dump
    from goldens.harness.cases.golden_case import GoldenCase
    from goldens.harness.cases.training_case import TrainingCase
    from goldens.kernels.assertion import assert_matches
    from goldens.spec.case import Case
    from goldens.timing.ratio import time_ratio
    from goldens.verbs.check import check
    from goldens.verbs.record import record
else:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if os.environ.get("GOLDENS_REQUIRE", "").strip():
    importlib.import_module("goldens.harness.unittest_run").watch_every_run()
