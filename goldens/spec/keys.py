"""The keys that name a golden's tensors, such as `grad blocks.0.weight`."""

import re

from goldens.base.enums import TextEnum


class Kind(TextEnum):
    """What a recorded tensor is."""

    OUTPUT = "output"
    GRAD = "grad"
    """The gradient of a parameter."""
    INPUT_GRAD = "input_grad"
    MAIN_GRAD = "main_grad"
    """A gradient that the main output alone gives, named as in `main_grad grad head.weight`. It fails no test."""
    BUFFER = "buffer"
    """A persistent buffer, after a run in training mode."""
    NO_GRAD = "no_grad"
    """An output under `torch.no_grad()`, of a model that takes another path there."""
    INPUT = "input"
    WEIGHT = "weight"
    TRACE = "trace"
    """A tensor that crossed a module's boundary. It helps to find a culprit, and never fails a test."""
    STEP = "step"
    """What is kept of an optimiser step of a training loop. `spec.loop_keys` describes the names."""


_KINDS = {kind.value: kind for kind in Kind}
"""A golden may hold tens of thousands of keys, and this is far quicker to ask than the enum."""
GRADIENTS = (Kind.GRAD, Kind.INPUT_GRAD)
RESULTS = (Kind.OUTPUT, *GRADIENTS, Kind.BUFFER)
"""What a run produces."""
SETUP = (Kind.INPUT, Kind.WEIGHT)
"""What a run is given."""


class Key(str):
    """A tensor's kind and name. It equals its text, which is what files store and users type."""

    kind: Kind
    name: str

    def __new__(cls, kind: Kind, name: str = "") -> "Key":
        key = super().__new__(cls, f"{kind} {name}" if name else kind.value)
        key.kind, key.name = kind, name
        return key

    def __reduce__(self) -> tuple[type, tuple[Kind, str]]:
        return Key, (self.kind, self.name)

    @classmethod
    def parse(cls, text: str) -> "Key":
        """Read a key from its text. Raises ValueError if it does not start with a kind."""
        kind, _, name = text.partition(" ")
        return cls(_KINDS.get(kind) or Kind(kind), name)


def matches(pattern: str, text: str) -> bool:
    """Match a whole text against a pattern. Only `*` is special, since names may hold brackets and question marks."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL) is not None
