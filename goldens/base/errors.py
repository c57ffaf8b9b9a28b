"""What can go wrong. Every message names the cause and the next step."""


class GoldenError(Exception):
    """No comparison could be made."""


class CaseError(GoldenError):
    """The case is declared wrongly, or its own code raised."""

    def reason(self, case: str) -> str:
        """The message without the case's name in front."""
        return str(self).removeprefix(f"{case}: ")


class MissingGolden(GoldenError):
    """The golden, or one lane of it, was never recorded."""


class DamagedGolden(GoldenError):
    """The file is not a golden that this release can trust."""


class Unavailable(GoldenError):
    """This machine lacks a device or a back end. Tests skip, unless GOLDENS_REQUIRE names it."""


class ImpossibleLane(MissingGolden):
    """Recording found that the subject cannot run in this lane. Its test skips with the reason."""


class Refused(GoldenError):
    """Recording would give a golden that protects nothing, or would lose something."""
