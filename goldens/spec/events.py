"""The moments of a run at which a culprit can be found."""

from dataclasses import dataclass

from goldens.spec import keys


@dataclass(frozen=True)
class Call:
    module: str
    index: int
    """How often the module was called before."""
    caller: str


@dataclass(frozen=True)
class Event:
    """One tensor crossing a module's boundary."""

    call: Call
    phase: str
    path: str

    @property
    def key(self) -> str:
        return keys.join(keys.TRACE, f"{self.call.module}#{self.call.index} {self.phase} {self.path}".rstrip())

    @property
    def backward(self) -> bool:
        return self.phase in (keys.GRAD_ENTERED, keys.GRAD_RETURNED)

    @property
    def produced(self) -> bool:
        """Whether the module made this tensor, as opposed to being handed it."""
        return self.phase in (keys.RETURNED, keys.GRAD_RETURNED)
