"""How a golden's runs are prepared, beyond what its case declares. docs/methods/format.md describes each version."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LATEST_RULES = 4


@dataclass(frozen=True)
class Rules:
    """What every check must do as recording did. A golden keeps its rules until it is recorded with `--force`."""

    version: int = LATEST_RULES
    seed_names: Mapping[str, str] = field(default_factory=dict)
    """For each module or weight that has been renamed, the name that it is still seeded by."""
    fills_padding: bool = False
    """Whether an embedding's padding row is seeded like the others, because the model cannot bear a row of zeros."""
    upstream: Mapping[str, float] = field(default_factory=dict)
    """The factor on an output's upstream gradient, where it is not 1."""
    kept: frozenset[str] | None = None
    """The weights that recording did not seed, by the names that they would be seeded by. None while it decides."""
    checkpoint: bool = False
    """Whether the model is large or quantised. `model()` then makes its weights for fp64 as for any other lane, and
    the values of large weights have no fingerprints."""
    quantised: bool = False
    """Whether the model is quantised and any reference is not. The model then gives its own truth."""

    @property
    def derives_state(self) -> bool:
        """Whether random buffers, and what torch's layers derive from a weight, agree with the seeded weights."""
        return self.version >= 2

    @property
    def as_written(self) -> bool:
        """Whether a run keeps loaded weights, tables, eval mode and the inputs' memory as the user's code made them."""
        return self.version >= 3

    @property
    def finds_loose_copies(self) -> bool:
        """Whether a loop's copies of the weights are also found in NumPy arrays and in tensors on their own."""
        return self.version >= 4

    @property
    def knows_checkpoints(self) -> bool:
        """Whether packed, offloaded and meta weights have rules of their own, and recording may set `checkpoint`."""
        return self.version >= 4
