"""A golden in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from goldens.numerics.summary import UNBOUNDED, Gap, Summary
from goldens.spec import keys
from goldens.spec.blueprint import Blueprint
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP32, FP64, Column, Lane, Precision
from goldens.spec.loop_keys import is_judged
from goldens.spec.options import RecordedOptions
from goldens.spec.rules import Rules
from goldens.tolerance.results import fp32_estimate
from goldens.tolerance.segments import ANY_ERROR, RecordedSegments

T = TypeVar("T")
Tolerances = Mapping[Key, Gap]
FORMAT = 4
"""The version of the file format that this release writes."""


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
    impossible: dict[Column, str]
    """Why the model could not run in each of the others, or in a lane of a calibrated device."""
    tolerances: dict[Column, dict[Key, Gap]]
    """The measured tolerances, before the case's `widen` is applied."""
    output_dtypes: dict[Precision, dict[Key, str]]
    timings: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Ratio, low and high, by kind of hardware and then by what was timed ("cpu fp32 forward")."""
    notes: list[str] = field(default_factory=list)
    model_ran: bool = True
    """False if only the reference ran, because the machine lacked the model's device."""
    segments: dict[Column, RecordedSegments] = field(default_factory=dict)
    """For each half-precision lane that is judged segment by segment, or that was meant to be."""
    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0), compare=False)
    """One number for each value that the fp64 run computed, sorted."""
    renames: list[dict[str, str]] = field(default_factory=list)
    """Each `renamed=` that it has taken in, oldest first."""
    blueprint: Blueprint | None = None
    """None if only the model itself can make its weights."""
    autocast: dict[Precision, list[str]] = field(default_factory=dict)
    """For a training loop, the modules that it calls under autocast in each half precision."""
    rules: Rules = field(default_factory=Rules)
    writes: list[str] = field(default_factory=list)
    """The inputs that the model writes to."""
    excused: dict[str, str] = field(default_factory=dict)
    """Why a lane goes without one of its further runs, such as "fp16 under no_grad"."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The version of each library, other than torch, whose code ran."""
    format: int = FORMAT
    """The version of the file that it was read from."""

    @property
    def widest(self) -> Precision:
        """The widest precision that the subject runs in. With a reference, the truth may be wider."""
        return next((precision for precision in Precision if precision not in self.impossible), self.truth)

    @property
    def truth_tolerances(self) -> dict[Key, Gap]:
        """The tolerances of the truth's own precision. A tensor that is smaller than its own is rounding noise."""
        return self.tolerances[Column(self.truth)]

    @property
    def calibrated(self) -> list[Column]:
        """The columns that belong to one type of device."""
        return [column for column in self.tolerances if column.device_type]

    def can_check(self, lane: Lane) -> bool:
        return lane.column in self.tolerances or (
            lane.precision in self.precisions and lane.column not in self.impossible
        )

    def why_impossible(self, lane: Lane) -> str | None:
        """Why the model could not run in a lane when that was last tried, if it could not."""
        return (
            None if self.can_check(lane) else self.impossible.get(lane.column, self.impossible.get(lane.column.general))
        )

    def segments_for(self, lane: Lane) -> RecordedSegments | None:
        return self.segments_of(lane.column)

    def segments_of(self, column: Column) -> RecordedSegments | None:
        return self.segments.get(column, self.segments.get(column.general))

    def column_for(self, lane: Lane) -> Column:
        return lane.column if lane.column in self.tolerances else lane.column.general

    def tolerances_for(self, lane: Lane) -> dict[Key, Gap]:
        """The tolerances that apply in a lane, with the case's `widen`."""
        return self.widened(self.column_for(lane))

    def fp32_tolerances(self, device: str) -> dict[Key, Gap]:
        """fp32's tolerances. If that lane was not recorded, they are estimated from fp64's."""
        lane = Lane(device, FP32)
        if self.column_for(lane) in self.tolerances:
            return self.tolerances_for(lane)
        return {
            key: fp32_estimate(tolerance) if self.tensors[key].inexact else tolerance
            for key, tolerance in self.widened(Column(FP64)).items()
        }

    def widened(self, column: Column) -> dict[Key, Gap]:
        tolerances = dict(self.tolerances[column])
        for pattern, factor in self.options.widen.items():
            for key, (distance, along) in self.tolerances[column].items():
                if self.is_result(key) and keys.matches(pattern, key):
                    tolerances[key] = max(tolerances[key], Gap(distance * factor, along * factor))
        return tolerances

    def with_keys(self, new_key: Callable[[Key], Key | None]) -> "Golden":
        """The golden with other keys, and without the tensors that get none."""
        new_keys = {key: new for key in self.tensors if (new := new_key(key)) is not None}

        def renamed(table: Mapping[Key, T]) -> dict[Key, T]:
            return {new_keys[key]: value for key, value in table.items() if key in new_keys}

        return replace(
            self,
            tensors=renamed(self.tensors),
            tolerances={column: renamed(known) for column, known in self.tolerances.items()},
            output_dtypes={precision: renamed(known) for precision, known in self.output_dtypes.items()},
        )

    def with_tensors(self, tensors: Mapping[Key, Summary], tolerances: Mapping[Column, Tolerances]) -> "Golden":
        """The golden with more tensors. Where one has no tolerance, it fails no test."""
        unjudged = dict.fromkeys(tensors, UNBOUNDED)
        return replace(
            self,
            tensors={**self.tensors, **tensors},
            tolerances={
                column: {**known, **unjudged, **tolerances.get(column, {})} for column, known in self.tolerances.items()
            },
        )

    def of_kind(self, *kinds: Kind) -> dict[Key, Summary]:
        return {key: summary for key, summary in self.tensors.items() if key.kind in kinds}

    @property
    def results(self) -> dict[Key, Summary]:
        """The tensors that a run produces and is judged by."""
        return {key: summary for key, summary in self.tensors.items() if self.is_result(key)}

    @property
    def main_output(self) -> Key | None:
        """The loss, or else the first floating output, or else the first of any kind."""
        outputs = {key: summary for key, summary in self.of_kind(Kind.OUTPUT).items() if summary.size}
        return min(outputs, key=lambda key: (not outputs[key].inexact, key.name != "loss"), default=None)

    def is_result(self, key: Key) -> bool:
        """A training loop's outputs and gradients are those of its first calls, which only help to find a culprit."""
        return is_judged(key) if self.options.loop else key.kind in (*keys.RESULTS, Kind.NO_GRAD)

    def blind_tensors(self, column: Column, stepwise: bool = True) -> tuple[list[Key], int]:
        """The results for which zeros would pass, and how many results there are. Pure rounding noise is left out."""
        noise, tolerances = self.truth_tolerances, self.widened(column)
        signal = {key: s.norm for key, s in self.results.items() if s.norm > noise[key].distance}
        blind = [key for key, norm in signal.items() if norm <= min(tolerances[key])]
        segments = self.segments_of(column)
        # A segment shows a fault of its own lane. One that the fp64 run shares takes a wider lane to show.
        if (
            stepwise
            and segments
            and not segments.unavailable
            and not all(precision.half for precision in self.precisions)
        ):
            blind = [key for key in blind if not self._has_segment(key, segments)]
        return blind, len(signal)

    def _has_segment(self, key: Key, segments: RecordedSegments) -> bool:
        is_float = key.kind != Kind.NO_GRAD and self.tensors[key].dtype.startswith("float")
        return is_float and segments.errors.get(key) != ANY_ERROR
