"""`assert_matches`: a kernel against its plain form, with no file and no tolerance to choose."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from goldens.base.errors import CaseError, ModelError, Refused
from goldens.base.wording import printable
from goldens.kernels.halves import HalvedWidths
from goldens.kernels.history import mismatch_after_another_call
from goldens.kernels.pair import Pair, Trial
from goldens.kernels.report import report
from goldens.kernels.scratch import declared_scratch
from goldens.kernels.standard import Mismatch, Standard
from goldens.kernels.stress import stress_trials
from goldens.run.state.environment import isolated
from goldens.run.subject.inputs import as_arguments
from goldens.run.trees import tensors_of
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.keys import GRADIENTS, Key, Kind

__unittest = True  # unittest leaves this module's frames out of a failure's traceback.
_LARGE_TOLERANCE = 0.5
"""A gradient or a buffer that passed under a smaller tolerance than this was really judged."""
_RESULTS = (Kind.OUTPUT, Kind.INPUT)


def assert_matches(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    *,
    weight_map: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None,
    outputs: Callable[[Any, Any], Any] | None = None,
    stress: bool = False,
    scratch: Iterable[int | str] = (),
) -> None:
    """Assert that a function or module computes what its reference does, as accurately as rounding allows.

    The truth is the reference's result in fp64. The tolerances are measured from the reference's own error in the
    inputs' dtype. Outputs are checked, and so are the gradients of the parameters and inputs that require one, unless
    the call is made under `torch.no_grad()`. Inputs, modules, random generators and torch's flags stay as they were.

    Args:
        candidate: The function or module to test. It has to run only on the inputs' device, in their dtype.
        reference: A plain function or module that computes the same. It runs as it is, and also in fp64: on the
            inputs' device, or else on the CPU.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, on the device and in the dtype to test.
        weight_map: Given the reference's weights by name, returns the candidate's. `dict` copies them by name.
            Without it, each side runs with its own weights and buffers.
        outputs: Given either side's output and the inputs, returns what to compare in place of the output.
        stress: Also try other layouts, odd widths, and very small and large inputs, wherever the reference copes.
        scratch: What the candidate overwrites on purpose: an input's position or keyword, "upstream" for its upstream
            gradient, or "output" for its last result. Its results are still judged.

    Raises:
        AssertionError: Values, shapes, dtypes or the set of gradients differ. Or the candidate overwrites something
            that the reference does not, and `scratch` does not list it.
        GoldenError: Nothing could be compared. An argument is not valid, either side raised on the given inputs, the
            reference has no wider run or returns no values, or zeros would pass for an output.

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
    trial = Trial(as_arguments(inputs, f"{name}: inputs is"))
    if any(tensor.is_meta for tensor in tensors_of(trial.inputs).values()):
        raise CaseError(f"{name}: an input is on 'meta', so it has no values. Make it on a real device.")
    gradients = "all" if torch.is_grad_enabled() else "none"
    chosen = partial(_chosen_outputs, outputs)
    declared = declared_scratch(name, scratch, trial.inputs)
    pair = Pair(name, candidate, reference, trial, weight_map, declared, outputs=chosen, gradients=gradients)
    with isolated(pair.lane.device):
        standard, mismatch = mismatch_after_another_call(_standard(pair, trial))
        if not mismatch:
            _refuse_blind_outputs(standard)
        failure = report(mismatch) if mismatch else _stress_failure(pair, trial) if stress else None
    if failure:
        raise AssertionError(failure)
    for remark in _unjudged(standard):
        warnings.warn(printable(f"{name} [{pair.lane}]: {remark}"), stacklevel=2)


def _chosen_outputs(choose: Callable[[Any, Any], Any] | None, output: Any, inputs: Any) -> Any:
    """What is compared. A named tuple counts as a plain one, since a kernel seldom returns its reference's class."""
    chosen = choose(output, inputs) if choose else output
    return tuple(chosen) if isinstance(chosen, tuple) else chosen


def _standard(pair: Pair, trial: Trial) -> Standard:
    """Run the reference on the user's inputs, and refuse one that would let any candidate pass."""
    name, lane = pair.case.name, pair.lane
    try:
        standard = Standard(pair, trial)
    except ModelError as error:
        weights = [weight for weight in pair.reference.parameters() if weight.is_floating_point()]
        if all(weight.dtype is lane.weight_dtype and weight.device.type == lane.device_type for weight in weights):
            raise
        advice = f"Modules run as they are, so move both: .to({lane.device!r}, {lane.weight_dtype})"
        raise ModelError(f"{error}. {advice}") from error.__cause__
    results = [key for key, tensor in standard.usual.tensors.items() if key.kind in _RESULTS and tensor is not None]
    if not results:
        raise Refused(f"{name}: the reference returned no values. Return tensors, or choose them with outputs=.")
    judged = [key for key in results if key in standard.expectations]
    if judged and all(key in standard.floating and standard.floating[key].all_nan for key in judged):
        raise Refused(f"{name}: every output of the reference is NaN in {lane}. Fix the reference or the inputs.")
    return standard


def _is_blind(standard: Standard, key: Key) -> bool:
    """Whether zeros would pass for a result that is not zero."""
    expectation = standard.floating.get(key)
    return expectation is not None and expectation.zeros_would_pass and not standard.zeros.is_zero(key)


def _refuse_blind_outputs(standard: Standard) -> None:
    pair = standard.pair
    for key in standard.passed:
        if key.kind in _RESULTS and _is_blind(standard, key):
            raise Refused(
                printable(
                    f"{pair.case.name} [{pair.lane}]: rounding is as large as {key}, so zeros would pass for it. "
                )
                + "Upcast in the reference, choose inputs on which less cancels or underflows, or leave it out with "
                "outputs=."
            )


def _stress_failure(pair: Pair, given: Trial) -> str | None:
    """The report on the first other inputs that the reference copes with and the candidate does not."""
    halved = HalvedWidths()
    attempt(pair.case, partial(pair.run, given, probes=[halved]))
    for trial in stress_trials(given, halved.widths):
        mismatch = _stress_mismatch(pair, trial)
        if isinstance(mismatch, Mismatch):
            if not (trial.control and isinstance(_stress_mismatch(pair, trial.control), Mismatch)):
                return report(mismatch)
        elif mismatch and not trial.control:  # A candidate may refuse a width.
            lines = (
                f"{pair.case.name} [{pair.lane}]: {mismatch.reason}",
                f"the given inputs match, but not with {trial.description}",
                "Accept such inputs, as the reference does. If they cannot occur, leave out stress=True.",
            )
            return "\n  ".join(map(printable, lines))
    return None


def _stress_mismatch(pair: Pair, trial: Trial) -> Mismatch | CannotRun | None:
    """None if the candidate matches, or if the reference does not cope with these inputs."""
    try:
        standard = Standard(pair, trial)
    except (ModelError, Refused):
        return None
    if (trial.scales or trial.control) and not standard.reference_copes:
        return None

    def mismatch() -> Mismatch | None:
        found = pair.run(trial, candidate=True)
        return standard.mismatch(found) or standard.strided_mismatch(found, found.tensors)

    return attempt(pair.case, mismatch)


def _unjudged(standard: Standard) -> Iterator[str]:
    """What a passing call did not really check."""
    for key, kind in standard.usual.facts.opaque.items():
        yield f"{key} ({kind}) cannot be opened, so it is not checked. Return its tensors from outputs=."
    for key in standard.unwritten:
        advice = "If that is a result, return it from outputs=. If not, write to a clone."
        yield f"only the reference writes to {key}. {advice}"
    if standard.unshared_weights:
        yield (
            "the candidate uses weights that it does not hold, so their gradients are not checked. "
            "Pass the modules themselves, or pass the weights as inputs."
        )
    if uncompared := sorted(standard.pair.uncompared):
        more = f" and {len(uncompared) - 1} more are" if len(uncompared) > 1 else " is"
        yield (
            f"{uncompared[0]}{more} not checked, since the candidate has no weight of that name and value. "
            "Pass weight_map= to pair them, or call assert_matches under torch.no_grad()."
        )
    results = standard.usual.tensors.items()
    if empty := [
        key for key, tensor in results if key.kind == Kind.OUTPUT and tensor is not None and not tensor.numel()
    ]:
        yield f"{', '.join(empty)} is empty, so only its shape and dtype are checked."
    wide = [key for key, finding in standard.passed.items() if finding.allowed >= _LARGE_TOLERANCE or finding.remark]
    if blind := [key for key in wide if key.kind in (*GRADIENTS, Kind.BUFFER) and _is_blind(standard, key)]:
        yield f"rounding is as large as {', '.join(blind)}, so zeros would pass. Use other inputs for that."
