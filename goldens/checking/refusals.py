"""What is refused because it would protect nothing: a golden, a lane or a run."""

from collections.abc import Collection, Mapping
from typing import NoReturn

from goldens.base.errors import CaseError, Refused
from goldens.judge.golden import Golden
from goldens.numerics.summary import Summary
from goldens.run.runner import Observation
from goldens.spec import keys
from goldens.spec.case import Case, suggestion
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane


def unopened_outputs(case: Case, run: Observation) -> list[str]:
    """A remark for each output that cannot be opened. Raises if all else that the model gave is counts and names."""
    opaque = {key: kind for key, kind in run.facts.opaque.items() if key.kind == Kind.OUTPUT}
    results = [(key, s) for key, s in run.tensors.items() if key.kind in (Kind.OUTPUT, *keys.GRADIENTS) and s.size]
    if opaque and not any(key.kind != Kind.OUTPUT or (s.size > 1 and s.dtype != "uint8") for key, s in results):
        key, kind = next(iter(opaque.items()))
        raise Refused(
            f"{case.name}: {key} is a {kind}, which cannot be opened, and the model returns no other tensor of values. "
            "So a test would pass whatever it computed. Return its tensors from outputs()."
        )
    return [f"{key} ({kind}) cannot be opened, so it is not checked" for key, kind in opaque.items()]


def refuse_lane(case: Case, lane: Lane, problem: str, remedy: str = "") -> NoReturn:
    leave_out = "Set autocast=False" if lane.autocast else f"Leave {lane.dtype} out of the case's dtypes"
    raise Refused(f"{case.name}: the {lane.precision} lane {problem}. {leave_out}{remedy}.")


def refuse_draws(case: Case, golden: Golden, via: str) -> None:
    if golden.draws:
        raise CaseError(
            f"{case.name}: the model draws random numbers, as active dropout does, and a {via} run would draw others. "
            "Use eval mode or set dropout to 0."
        )


def refuse_other_tensors(case: Case, golden: Golden, lane: Lane, which: str) -> NoReturn:
    refuse_lane(case, lane, f"gives other tensors than {golden.truth} does ({which})")


def refuse_no_lanes(case: Case, golden: Golden) -> None:
    if not golden.precisions:
        raise Refused(f"{case.name}: none of its lanes can run. {' '.join(golden.impossible.values())}")


def refuse_nan(case: Case, results: Mapping[Key, Summary], culprits: str) -> None:
    with_nan = [key for key, summary in results.items() if summary.non_finite.nan]
    if with_nan and "nan" not in case.allow:
        raise Refused(
            f"{case.name}: {with_nan[0]} holds NaN. Fix {culprits}, or declare allow=['nan']. "
            "Reading memory from torch.empty gives NaN too."
        )


def refuse_unmatched_widen(case: Case, results: Collection[Key]) -> None:
    for pattern in case.widen:
        if not any(keys.matches(pattern, key) for key in results):
            hint = suggestion(pattern, results)
            raise CaseError(f"{case.name}: widen names {pattern!r}, which matches no tensor.{hint}")
