"""`assert_matches`: a kernel against its plain form, with no file and no tolerance to choose."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from goldens.base.errors import CaseError, ModelError, Refused
from goldens.base.wording import printable
from goldens.capture.environment import isolated
from goldens.capture.user_code import CannotRun, attempt
from goldens.kernels.comparison import Matching
from goldens.kernels.executor import tensors_by_name
from goldens.kernels.pair import Pair, Trial
from goldens.kernels.report import report
from goldens.kernels.stress import stress_trials
from goldens.spec.keys import Kind

__unittest = True  # unittest leaves this module's frames out of a failure's traceback.
_BLIND = 0.5
"""A tensor that passes with this relative error was not really judged."""


def assert_matches(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    *,
    weight_map: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None,
    outputs: Callable[[Any, Any], Any] | None = None,
    stress: bool = False,
) -> None:
    """Assert that a function or module computes what its reference does, as accurately as rounding allows.

    The truth is the reference's result in fp64. The tolerances are measured from the reference's own error in the
    inputs' dtype. Outputs are checked, and so are the gradients of the parameters and inputs that require one, unless
    the call is made under `torch.no_grad()`. Inputs, modules, random generators and torch's flags stay as they were.

    Args:
        candidate: The function or module to test. It has to run only on the inputs' device, in their dtype. A module
            gets the reference's weights for the time of the call.
        reference: A plain function or module that computes the same. It runs as it is, and also in fp64: on the
            inputs' device, or else on the CPU.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, on the device and in the dtype to test.
        weight_map: Given the reference's weights by name, returns the candidate's. Without it, weights are paired by
            name, and then by order among those of one shape.
        outputs: Given either side's output and the inputs, returns what to compare in place of the output.
        stress: Also try inputs that are very small, very large and not contiguous, wherever the reference copes.

    Raises:
        AssertionError: Values, shapes, dtypes or the set of gradients differ. Or the candidate writes to an input or
            to its upstream gradient, and the reference does not.
        GoldenError: Nothing could be compared. An argument is not valid, either side raised on the given inputs, or
            the reference has no wider run or returns no values.

    Warns:
        UserWarning: A tensor could not be judged.

    Example:
        >>> def plain(x):
        ...     return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        >>> def without_epsilon(x):
        ...     return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True)).to(x.dtype)
        >>> x = torch.randn(33, 129, dtype=torch.bfloat16, requires_grad=True)
        >>> goldens.assert_matches(without_epsilon, plain, x)
        >>> goldens.assert_matches(without_epsilon, plain, x, stress=True)
        Traceback (most recent call last):
        AssertionError: without_epsilon [cpu bf16]: the math changed
        ...
          the given inputs match, but not with input 0 multiplied by 2**-10
        ...
    """
    __tracebackhide__ = True  # pytest points at the caller's line.
    name = getattr(getattr(candidate, "func", candidate), "__name__", type(candidate).__name__)
    trial = Trial(_arguments(name, inputs))
    gradients = "all" if torch.is_grad_enabled() else "none"
    chosen = partial(_chosen_outputs, outputs)
    pair = Pair(name, candidate, reference, trial, weight_map=weight_map, outputs=chosen, gradients=gradients)
    with isolated(pair.lane.device):
        matching = _matching(pair, trial)
        mismatch = matching.mismatch()
        failure = report(matching, mismatch) if mismatch else _stress_failure(pair, trial) if stress else None
    if failure:
        raise AssertionError(failure)
    for remark in _unjudged(matching):
        warnings.warn(printable(f"{name} [{pair.lane}]: {remark}"), stacklevel=2)


def _arguments(name: str, inputs: Any) -> tuple[Any, ...] | Mapping[str, Any]:
    inputs = (inputs,) if isinstance(inputs, Tensor | torch.nn.utils.rnn.PackedSequence) else inputs
    if not isinstance(inputs, tuple | Mapping):
        raise CaseError(
            f"{name}: inputs is a {type(inputs).__name__}. "
            "Pass a tensor, a tuple of arguments or a dict of keyword arguments. One argument is `(value,)`."
        )
    if any(tensor.is_meta for tensor in tensors_by_name(inputs).values()):
        raise CaseError(f"{name}: an input is on 'meta', so it has no values. Make it on a real device.")
    return inputs


def _chosen_outputs(choose: Callable[[Any, Any], Any] | None, output: Any, inputs: Any) -> Any:
    """What is compared. A named tuple counts as a plain one, since a kernel seldom returns its reference's class."""
    chosen = choose(output, inputs) if choose else output
    return tuple(chosen) if isinstance(chosen, tuple) else chosen


def _matching(pair: Pair, trial: Trial) -> Matching:
    """Run the reference on the user's inputs, and refuse one that would let any candidate pass."""
    name, lane = pair.case.name, pair.lane
    try:
        matching = Matching(pair, trial)
    except ModelError as error:
        weights = [weight for weight in pair.reference.parameters() if weight.is_floating_point()]
        if all(weight.dtype is lane.weight_dtype and weight.device.type == lane.device_type for weight in weights):
            raise
        advice = f"Modules run as they are, so move both: .to({lane.device!r}, {lane.weight_dtype})"
        raise ModelError(f"{error}. {advice}") from error.__cause__
    results = [
        key for key, t in matching.usual.tensors.items() if key.kind in (Kind.OUTPUT, Kind.INPUT) and t is not None
    ]
    if not results:
        raise Refused(f"{name}: the reference returned no values. Return tensors, or choose them with outputs=.")
    judged = [matching.expectations[key] for key in results if key in matching.expectations]
    if judged and all(each.all_nan for each in judged):
        raise Refused(f"{name}: every output of the reference is NaN in {lane}. Fix the reference or the inputs.")
    return matching


def _stress_failure(pair: Pair, given: Trial) -> str | None:
    """The report on the first extreme inputs that the reference copes with and the candidate does not."""
    for trial in stress_trials(given):
        try:
            matching = Matching(pair, trial)
        except (ModelError, Refused):
            continue
        if trial.scales and not matching.reference_copes:
            continue
        mismatch = attempt(pair.case, matching.mismatch)
        if isinstance(mismatch, CannotRun):
            return printable(f"{pair.case.name} [{pair.lane}]: {mismatch.reason}") + (
                f"\n  the given inputs match, but not with {printable(trial.description)}"
                "\n  Accept such inputs, as the reference does. If they cannot occur, leave out stress=True."
            )
        if mismatch:
            return report(matching, mismatch)
    return None


def _unjudged(matching: Matching) -> list[str]:
    remarks = [
        f"{key} ({kind}) cannot be opened, so it is not checked. Return its tensors from outputs=."
        for key, kind in matching.usual.facts.opaque.items()
    ]
    remarks += [
        f"only the reference writes to {key}. If that is a result, return it from outputs=. If not, write to a clone."
        for key in matching.unwritten
    ]
    if matching.unshared_weights:
        remarks.append(
            "the candidate uses weights that it does not hold, so their gradients are not checked. "
            "Pass the modules themselves, or pass the weights as inputs."
        )
    blind = [f.key for f in matching.passed if not f.remark and f.error >= _BLIND and not matching.is_zero(f.key)]
    if blind:
        remarks.append(f"rounding is as large as {', '.join(blind)}, so zeros would pass. Use other inputs for that.")
    return remarks
