"""The options of a case that its golden stores."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RecordedOptions:
    """The options that shape a golden's content.

    Every field has a default, which is what a file without that field means. So a new option leaves old goldens alone.
    """

    train: bool = False
    weights: str = "seeded"
    gradients: str = "all"
    seed: int = 0
    widen: dict[str, float] = field(default_factory=dict)
    allow: list[str] = field(default_factory=list)
    budget: int | None = 256_000
    reference: bool = False
    """Whether the truth came from a reference model."""
    stepwise: bool = True
    loop: bool = False
    """Whether the case is a training loop."""
    own_autocast: bool = False


BINDING = ("loop", "train", "weights", "gradients", "seed", "widen")
"""The options that change what a run gives or is held to. The others only shape the next recording."""
