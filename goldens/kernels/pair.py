"""Runs a candidate and its reference as the user built them, and leaves both as they were."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.devices import as_fp64
from goldens.base.errors import CaseError
from goldens.kernels.earlier_call import EarlierCall, give_other_values
from goldens.kernels.executor import KernelCall
from goldens.kernels.weights import WeightPairs
from goldens.numerics.tensors import is_inexact, is_plain
from goldens.run.device_errors import device_errors
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.execution import RunFacts, execute
from goldens.run.probes import Probe
from goldens.run.state import layouts
from goldens.run.state.environment import differentiable_rnns, reseed
from goldens.run.state.guard import Snapshot, guarded
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.subject.functions import as_module, require_runnable
from goldens.run.subject.inputs import Inputs, converted_inputs
from goldens.run.subject.reference import ReferenceLink
from goldens.run.trees import tensors_of
from goldens.run.user_code import CannotRun, attempt
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES, FP32, FP64, Lane, Precision

WeightMap = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Trial:
    """One set of inputs, and what comes before the call that gets them."""

    inputs: Inputs
    description: str | None = None
    """How they differ from the user's, if they do."""
    advice: str | None = None
    """What to look for if only these inputs fail."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """The factor that each input was multiplied by."""
    control: "Trial | None" = None
    """For an odd width, inputs of another even one. If the sides differ there too, one has the width built in."""
    after_another_call: bool = False
    """Whether a call on other values comes first, with no state put back in between."""
    other_values: bool = False
    """Whether this call gets those other values too."""


@dataclass(frozen=True)
class Run:
    """The tensors that one call gave, under the reference's names."""

    tensors: dict[Key, Tensor | None]
    facts: RunFacts
    call: KernelCall
    earlier: "Run | None" = None
    """The call on other values that came first, unless there was none or it raised."""


@dataclass(frozen=True)
class Variation:
    """How a run's inputs and weights differ from the user's."""

    promoted: Lane | None = None
    """The lane that they are all moved to."""
    disturbance: Disturbance | None = None
    rounded: bool = False
    """Whether disturbed values are rounded to their own dtype, so that runs in any lane get the same ones."""
    inputs_only: bool = False
    """Whether the weights are left undisturbed, as they must be where the two sides hold them in other forms."""

    def applied(self, name: str, tensor: Tensor, disturbance: Disturbance | None, scale: float = 1.0) -> Tensor:
        dtype = tensor.dtype
        if lane := self.promoted:
            wide = torch.promote_types(lane.dtype, torch.complex64) if tensor.is_complex() else lane.dtype
            tensor = tensor.to(lane.device).to(wide if is_inexact(tensor) else dtype)
        if disturbance and tensor.is_floating_point() and is_plain(tensor):
            # Whole numbers are left alone, and scaling up makes every number whole.
            moved = disturbance.applied(as_fp64(tensor) / scale, name) * scale
            tensor = torch.empty_like(tensor).copy_(moved.to(dtype if self.rounded else tensor.dtype))
        return tensor


AS_GIVEN = Variation()


class Pair:
    """A candidate and its reference, in the lane that the inputs and an active autocast imply."""

    def __init__(
        self,
        name: str,
        candidate: Callable[..., Any],
        reference: Callable[..., Any],
        trial: Trial,
        weight_map: WeightMap | None,
        scratch: frozenset[int | str],
        **options: Any,
    ) -> None:
        """`options` are those of a Case."""
        self.candidate, self._call_candidate = _opened(name, "candidate", candidate)
        self.reference, self._call_reference = _opened(name, "reference", reference)
        self.scratch, self._copies_by_name = scratch, weight_map is dict
        # A function that holds no weights may use the other side's, as `lambda x: plain(x, fused.weight)` does.
        if weight_map is None or self._copies_by_name:
            if _is_bare_function(reference, self.reference):
                self.reference, self._call_reference = self.candidate, reference
            elif _is_bare_function(candidate, self.candidate):
                self.candidate, self._call_candidate = self.reference, candidate
        options["weight_map"] = self._by_name if self._copies_by_name else weight_map
        train = any(module.training for module in self.reference.modules())
        self.case = Case(
            name, lambda: candidate, lambda: trial.inputs, train, "keep", lambda: reference, devices=["cpu"], **options
        )
        self._cases = [replace(self.case, name=f"{name}: the {role}") for role in ("reference", "candidate")]
        self.lane = _lane_of([*tensors_of(trial.inputs).values(), *self.candidate.parameters()])
        self.own_weights: WeightPairs | None = None
        """None if the candidate has the reference's weights, or is given them."""
        if weight_map is None and self.candidate is not self.reference:
            self.own_weights = WeightPairs(self.candidate, self.reference)
        self.draws = False
        """Whether runs need portable randomness. The caller sets it once a run has drawn."""
        self.uncompared: set[Key] = set()
        """The reference's gradients and new buffers that the candidate has no counterpart for."""
        self._captured: dict[int, Tensor] = {}
        self._upstream: dict[object, Tensor] = {}

    def run(
        self,
        trial: Trial,
        variation: Variation = AS_GIVEN,
        *,
        candidate: bool = False,
        strided_upstream: bool = False,
        probes: Sequence[Probe] = (),
    ) -> Run:
        """Run the reference or the candidate, forward and backward."""
        lane, case = variation.promoted or self.lane, self._cases[candidate]
        module = self.candidate if candidate else self.reference
        with device_errors(case, lane), ExitStack() as stack:
            link = self._set_weights(stack, module, variation)
            stack.enter_context(differentiable_rnns(module))
            arguments = trial.inputs.values() if isinstance(trial.inputs, Mapping) else trial.inputs
            snapshot = Snapshot((), [value for value in arguments if not isinstance(value, Tensor)])
            stack.callback(snapshot.restore)
            inputs, leaves = converted_inputs(
                trial.inputs,
                lambda name, t: variation.applied(name, t, variation.disturbance, trial.scales.get(name, 1.0)),
                lambda _, tensor: tensor.requires_grad,
            )
            # An fp64 subject would run under the mode that promotes, which would hide a `.float()` in the candidate.
            as_given = Lane(lane.device, FP32) if lane.precision == FP64 and not variation.promoted else lane
            function = self._call_candidate if candidate else self._call_reference
            subject = Subject(case, as_given, module, function, inputs, leaves, {}, [], link)
            new_call = partial(KernelCall, lane, self._upstream)
            earlier = left = None
            if trial.after_another_call:
                first = new_call(before_call=give_other_values)
                earlier = attempt(case, partial(self._call, subject, first, candidate, variation))
                left = EarlierCall(first)
                first.release()
                snapshot.restore()
            before_call = give_other_values if trial.other_values else left.reuse_addresses if left else None
            call = new_call(strided_upstream, None if variation.rounded else variation.disturbance, before_call)
            stack.callback(call.release)
            run = self._call(subject, call, candidate, variation, probes)
            call.writes += left.overwritten_results() if left else []
        return run if earlier is None or isinstance(earlier, CannotRun) else replace(run, earlier=earlier)

    def _call(
        self, subject: Subject, call: KernelCall, candidate: bool, variation: Variation, probes: Sequence[Probe] = ()
    ) -> Run:
        for leaf in (*subject.module.parameters(), *subject.leaves.values()):
            leaf.grad = None
        reseed(subject.case.seed, "run", call.lane.device)
        capture = execute(subject, call, probes, draws=self.draws)
        tensors = capture.tensors
        if self.own_weights and candidate:
            tensors = self.own_weights.of_candidate(tensors, promoted=variation.promoted is not None)
        elif self.own_weights:
            if variation is AS_GIVEN:
                self.uncompared |= self.own_weights.uncompared(tensors)
            tensors = self.own_weights.of_reference(tensors)
        if subject.case.gradients != "none":
            tensors |= self._captured_gradients(call, candidate)
        return Run(tensors, capture.facts, call)

    def _set_weights(self, stack: ExitStack, module: nn.Module, variation: Variation) -> ReferenceLink | None:
        """Give one side's weights other memory, and their values for this run, until `stack` is closed."""
        modules = {"": self.reference} | ({} if module is self.reference else {"candidate ": module})
        for each in modules.values():
            stack.enter_context(guarded(each, shield=False))
        tensors = {f"captured {index}": tensor for index, tensor in enumerate(self._captured.values())}
        for tensor in tensors.values():
            stack.callback(setattr, tensor, "data", tensor.data)
        buffers = {side + name: t for side, each in modules.items() for name, t in each.named_buffers()}
        tensors |= {side + name: t for side, each in modules.items() for name, t in each.named_parameters()} | buffers
        tables = self.own_weights.other_tables if self.own_weights else set()

        def converted(name: str, tensor: Tensor) -> Tensor:
            disturbance = None if variation.inputs_only else variation.disturbance
            if disturbance and name in buffers:
                disturbance = self._of_table(disturbance, tensor) if id(buffers[name]) in tables else None
            return variation.applied(name, tensor, disturbance)

        for name, values in layouts.converted(tensors, converted).items():
            tensors[name].data = values
        return None if module is self.reference or self.own_weights else self._linked()

    def _of_table(self, disturbance: Disturbance, table: Tensor) -> Disturbance | None:
        """The candidate has rounded its own form of this buffer, but no more than the buffer's dtype demands."""
        if not table.is_floating_point():
            return None
        share = min(torch.finfo(table.dtype).eps / torch.finfo(self.lane.dtype).eps, 1)
        return replace(disturbance, size=disturbance.size * share)

    def _by_name(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        names = weights.parameters_of(self.candidate) | weights.buffers_of(self.candidate)
        return {name: tensor for name, tensor in given.items() if name in names}

    def _linked(self) -> ReferenceLink:
        """Give the candidate the reference's weights, each in the dtype and layout of its own."""
        own = weights.parameters_of(self.candidate) | weights.buffers_of(self.candidate)
        forms = {name: tensor.data for name, tensor in own.items()}
        stays_its_own = (lambda tensor, _: not tensor.requires_grad) if self._copies_by_name else None
        link = ReferenceLink(self.case, self.reference, self.candidate, stays_its_own)
        for name, tensor in own.items():
            if tensor.layout is torch.strided:
                tensor.data = torch.empty_like(forms[name]).copy_(tensor.data)
        return link

    def _captured_gradients(self, call: KernelCall, candidate: bool) -> dict[Key, Tensor | None]:
        """The gradients of tensors that a function uses without being given them, such as a global weight."""
        if not candidate:
            self._captured |= call.captured
        return {
            Key(Kind.GRAD, f"of captured tensor {index} {list(tensor.shape)}"): (
                None if tensor.grad is None else tensor.grad.clone()
            )
            for index, tensor in enumerate(self._captured.values())
            if id(tensor) in call.captured
        }


def _opened(name: str, role: str, call: Any) -> tuple[nn.Module, Callable[..., Any]]:
    require_runnable(call, f"{name}: the {role} is", "Pass")
    module, call = as_module(call)
    for path, weight in module.named_parameters():
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise CaseError(
                f"{name}: the {role}'s weight {path!r} has no values yet. "
                "Call a lazy module once first, and build on a real device rather than on 'meta'."
            )
    return module, call


def _is_bare_function(call: Callable[..., Any], module: nn.Module) -> bool:
    return not isinstance(call, nn.Module) and not [*module.parameters(), *module.buffers()]


def _lane_of(tensors: Sequence[Tensor]) -> Lane:
    """The first device that is not the CPU, and the narrowest dtype."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return Lane.of(device, torch.get_autocast_dtype(device.type), autocast=True)
    used = {tensor.dtype.to_real() for tensor in tensors}
    precisions: list[Precision] = [precision for precision, dtype in DTYPES.items() if dtype in used]
    return Lane(str(device), precisions[-1] if precisions else FP32)
