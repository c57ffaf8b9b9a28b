"""The base of the string enums."""

from enum import Enum


class TextEnum(str, Enum):
    """An enum whose members compare, print and serialise as their text."""

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)
