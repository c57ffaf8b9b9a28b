"""A golden in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from goldens.numerics.summary import Gap, Summary
from goldens.spec import keys
from goldens.spec.lanes import Lane

Bounds = Mapping[str, Gap]


@dataclass(frozen=True)
class Golden:
    name: str
    torch_version: str
    device: str
    options: dict[str, Any]
    truth: str
    """The precision of the run that the tensors come from: fp64, or fp32 where there is none."""
    tensors: dict[str, Summary]
    ties: list[list[str]]
    draws: bool
    lanes: list[str]
    """The precisions that can be checked."""
    impossible: dict[str, str]
    """Why each of the others that the case asked for cannot."""
    bounds: dict[str, dict[str, Gap]]
    """By precision ("fp16"), and by lane ("cuda fp16") where a device was calibrated."""
    output_dtypes: dict[str, dict[str, str]]
    timings: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Ratio, low and high, by kind of hardware and then by what was timed ("cpu fp32 forward")."""
    notes: list[str] = field(default_factory=list)

    @property
    def widest(self) -> str:
        """The widest precision that the subject runs in. With a reference, the truth may be wider."""
        return "fp32" if "fp64" in self.impossible else "fp64"

    def can_check(self, lane: Lane) -> bool:
        return lane.precision in self.lanes or str(lane) in self.bounds

    def bounds_for(self, lane: Lane) -> dict[str, Gap]:
        """The tolerances that apply in a lane, with the case's widening."""
        return self.widened(str(lane) if str(lane) in self.bounds else lane.precision)

    def widened(self, column: str) -> dict[str, Gap]:
        bounds = dict(self.bounds[column])
        for pattern, factor in self.options["widen"].items():
            for key, (distance, along) in self.bounds[column].items():
                if keys.kind_of(key) in keys.RESULTS and keys.matches(pattern, key):
                    bounds[key] = max(bounds[key], Gap(distance * factor, along * factor))
        return bounds

    def of_kind(self, *kinds: str) -> dict[str, Summary]:
        return {key: summary for key, summary in self.tensors.items() if keys.kind_of(key) in kinds}

    def reach(self, bounds: Bounds) -> tuple[list[str], int]:
        """The tensors for which zeros would pass, and how many count: those that are rounding noise do not."""
        noise = self.bounds[self.truth]
        signal = {key: s.norm for key, s in self.of_kind(*keys.RESULTS).items() if s.norm > noise[key].distance}
        return [key for key, norm in signal.items() if norm <= min(bounds[key])], len(signal)
