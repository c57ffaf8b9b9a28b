"""The base of the string enums."""

from enum import Enum


class TextEnum(str, Enum):
    """An enum whose members compare, print and serialise as their text."""

    # str's own methods are far cheaper than Enum's, and every key of a golden is formatted with them.
    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(self.value)
