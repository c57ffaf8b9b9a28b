"""A golden in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from goldens.numerics.summary import Gap, Summary
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.spec.options import RecordedOptions

Bounds = Mapping[Key, Gap]


@dataclass(frozen=True)
class Golden:
    """The recorded truth of one case, with its tolerances."""

    name: str
    torch_version: str
    device: str
    """The type of device that the truth was computed on."""
    options: RecordedOptions
    truth: Precision
    """The precision of the run that the tensors come from: fp64, or fp32 where there is none."""
    tensors: dict[Key, Summary]
    ties: list[list[str]]
    draws: bool
    precisions: list[Precision]
    """The precisions that can be checked."""
    impossible: dict[Precision, str]
    """Why each of the others that the case asked for cannot."""
    bounds: dict[Column, dict[Key, Gap]]
    """The measured tolerances, before the case's `widen` is applied."""
    output_dtypes: dict[Precision, dict[Key, str]]
    timings: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Ratio, low and high, by kind of hardware and then by what was timed ("cpu fp32 forward")."""
    notes: list[str] = field(default_factory=list)

    @property
    def lanes(self) -> list[Precision]:
        return self.precisions

    @property
    def widest(self) -> Precision:
        """The widest precision that the subject runs in. With a reference, the truth may be wider."""
        return FP32 if FP64 in self.impossible else FP64

    @property
    def truth_bounds(self) -> dict[Key, Gap]:
        """The tolerances of the truth's own precision. A tensor that is smaller than its own is rounding noise."""
        return self.bounds[Column(self.truth)]

    @property
    def calibrated(self) -> list[Column]:
        """The columns that belong to one type of device."""
        return [column for column in self.bounds if column.device_type]

    def can_check(self, lane: Lane) -> bool:
        return lane.precision in self.precisions or lane.column in self.bounds

    def column_for(self, lane: Lane) -> Column:
        return lane.column if lane.column in self.bounds else lane.column.general

    def bounds_for(self, lane: Lane) -> dict[Key, Gap]:
        """The tolerances that apply in a lane, with the case's `widen`."""
        return self.widened(self.column_for(lane))

    def widened(self, column: Column) -> dict[Key, Gap]:
        bounds = dict(self.bounds[column])
        for pattern, factor in self.options.widen.items():
            for key, (distance, along) in self.bounds[column].items():
                if key.kind in keys.RESULTS and keys.matches(pattern, key):
                    bounds[key] = max(bounds[key], Gap(distance * factor, along * factor))
        return bounds

    def of_kind(self, *kinds: Kind) -> dict[Key, Summary]:
        return {key: summary for key, summary in self.tensors.items() if key.kind in kinds}

    def blind_tensors(self, bounds: Bounds) -> tuple[list[Key], int]:
        """The results for which zeros would pass, and how many results there are. Pure rounding noise is left out."""
        noise = self.truth_bounds
        signal = {key: s.norm for key, s in self.of_kind(*keys.RESULTS).items() if s.norm > noise[key].distance}
        return [key for key, norm in signal.items() if norm <= min(bounds[key])], len(signal)
