"""Why a model cannot be exported, or its program cannot be run."""

from goldens.base.errors import GoldenError


class ExportError(GoldenError):
    """The model cannot be exported to this target, or the exported program failed. It is a `GoldenError`.

    Example:
        >>> try:
        ...     export_model(lambda x: x.sort().values, "clang", torch.randn(4))
        ... except ExportError as error:
        ...     print(str(error).splitlines()[0])
        Cannot export this model to clang:
    """


class UnsupportedUse(Exception):
    """An operator has a rule, but not for these arguments. The message completes "<operator> ..."."""
