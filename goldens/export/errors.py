"""Why a model cannot be exported, or its program cannot be run."""

from goldens.base.errors import GoldenError


class ExportError(GoldenError):
    """The model cannot be exported to this target, or the exported program failed."""


class UnsupportedUse(Exception):
    """An operator has a rule, but not for these arguments. The message completes "<operator> ..."."""
