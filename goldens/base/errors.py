"""What can go wrong. Every message names the cause and the next step."""


class GoldenError(Exception):
    """No comparison could be made. The message names the cause and the next step.

    Example:
        >>> try:
        ...     goldens.check(case, "net.h5")
        ... except goldens.GoldenError as error:
        ...     print(error)
        Net has no golden at net.h5. ...
    """


class CaseError(GoldenError):
    """The case is declared wrongly."""


class ModelError(GoldenError):
    """The user's own code raised. Its exception is the `__cause__`."""


class MissingGolden(GoldenError):
    """The golden, or one lane of it, was never recorded."""


class DamagedGolden(GoldenError):
    """The file is not a golden that this release can trust."""


class Unavailable(GoldenError):
    """This machine lacks a device, a compiler or a back end.

    Tests skip with its message, unless GOLDENS_REQUIRE names what is missing. Raise it from a back end of your own
    whose runtime is not installed.

    Example:
        >>> raise goldens.Unavailable("TensorRT is not installed: pip install tensorrt")
    """


class ImpossibleLane(MissingGolden):
    """Recording found that the subject cannot run in this lane. Its test skips with the reason."""


class Refused(GoldenError):
    """Recording would give a golden that protects nothing, or would lose something."""
