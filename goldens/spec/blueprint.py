"""What a golden stores so that its model's seeded weights can be made without building the model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Blueprint:
    """All that seeding depends on, apart from the names and shapes of the weights."""

    buffers: dict[str, list[int]] = field(default_factory=dict)
    """The shape of each persistent buffer that is seeded or starts at zero."""
    padding: dict[str, int] = field(default_factory=dict)
    """For each embedding table that has one, the row that stays zero."""
