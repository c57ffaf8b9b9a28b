"""Runs a candidate and its reference as the user built them, and leaves both as they were."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.capture import weights
from goldens.capture.device_errors import device_errors
from goldens.capture.environment import differentiable_rnns, reseed
from goldens.capture.functions import as_module
from goldens.capture.guard import Snapshot
from goldens.capture.probes import Probe
from goldens.capture.reference import ReferenceLink
from goldens.capture.run import RunFacts, execute
from goldens.capture.stepping import Disturbance
from goldens.capture.subject import Subject
from goldens.capture.tensor_memo import is_plain
from goldens.capture.trees import map_tensors
from goldens.kernels.executor import Watching, tensors_by_name, unexpanded
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES, FP32, FP64, Lane, Precision

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Trial:
    """One set of inputs."""

    inputs: tuple[Any, ...] | Mapping[str, Any]
    description: str = ""
    """How they differ from the user's. It is empty for the user's own."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """The factor that each input was multiplied by."""


@dataclass(frozen=True)
class Run:
    """The tensors that one run gave, under the reference's names."""

    tensors: dict[Key, Tensor | None]
    facts: RunFacts
    watched: Watching


class Pair:
    """A candidate and its reference, in the lane that the inputs and an active autocast imply."""

    def __init__(
        self, name: str, candidate: Callable[..., Any], reference: Callable[..., Any], trial: Trial, **options: Any
    ) -> None:
        """`options` are those of a Case."""
        self.candidate, self._call_candidate = _opened(name, "candidate", candidate)
        self.reference, self._call_reference = _opened(name, "reference", reference)
        # A function that holds no weights may use the other side's, as `lambda x: plain(x, fused.weight)` does.
        if not options.get("weight_map"):
            if _is_bare_function(reference, self.reference):
                self.reference, self._call_reference = self.candidate, reference
            elif _is_bare_function(candidate, self.candidate):
                self.candidate, self._call_candidate = self.reference, candidate
        train = any(module.training for module in self.reference.modules())
        self.case = Case(
            name, lambda: candidate, lambda: trial.inputs, train, "keep", lambda: reference, devices=["cpu"], **options
        )
        self._cases = [replace(self.case, name=f"{name}: the {role}") for role in ("reference", "candidate")]
        self.lane = _lane_of([*tensors_by_name(trial.inputs).values(), *self.candidate.parameters()])
        self.draws = False
        """Whether runs need portable randomness. The caller sets it once a run has drawn."""
        self._captured: dict[int, Tensor] = {}
        self._upstream: dict[object, Tensor] = {}

    def run(
        self,
        trial: Trial,
        *,
        candidate: bool = False,
        promoted: Lane | None = None,
        disturbance: Disturbance | None = None,
        rounded: bool = False,
        strided_upstream: bool = False,
        probes: Sequence[Probe] = (),
    ) -> Run:
        """Run the reference or the candidate, as it is or with every value moved to the lane `promoted`.

        With `rounded`, disturbed values are rounded to their own dtype, so that a promoted run gets the same ones.
        """
        lane = promoted or self.lane
        case = self._cases[candidate]

        def converted(name: str, tensor: Tensor, disturb: bool = True, scale: float = 1.0) -> Tensor:
            tensor, dtype = tensor.detach(), tensor.dtype
            if promoted:
                wide = torch.promote_types(lane.dtype, torch.complex64) if tensor.is_complex() else lane.dtype
                tensor = tensor.to(lane.device, wide if weights.is_inexact(tensor) else None)
            if disturbance and disturb and tensor.is_floating_point() and is_plain(tensor):
                # Whole numbers are left alone, and scaling up makes every number whole.
                moved = disturbance.applied(tensor.double() / scale, name) * scale
                tensor = torch.empty_like(tensor).copy_(moved.to(dtype) if rounded else moved)
            return tensor

        with device_errors(case, lane), ExitStack() as stack:
            for module in dict.fromkeys([self.reference, self.candidate if candidate else self.reference]):
                stack.enter_context(_left_as_it_was(module, trial))
            for name, weight in weights.parameters_of(self.reference).items():
                weight.data = converted(name, weight).clone()
            _convert_buffers(self.reference, converted)
            for tensor in self._captured.values():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = converted(f"captured {tensor.shape}", tensor)
            module, call = self.reference, self._call_reference
            link = None
            if candidate:
                module, call = self.candidate, self._call_candidate
                if module is not self.reference:
                    link = self._linked(converted)
            stack.enter_context(differentiable_rnns(module))
            inputs, leaves = _placed(trial, converted)
            watched = Watching(lane, self._upstream, strided_upstream, None if rounded else disturbance)
            stack.callback(watched.restore_captured)
            # An fp64 subject would run under the mode that promotes, which would hide a `.float()` in the candidate.
            as_given = Lane(lane.device, FP32) if lane.precision == FP64 and not promoted else lane
            reseed(case.seed, "run", lane.device)
            subject = Subject(case, as_given, module, call, inputs, leaves, {}, [], link)
            capture = execute(subject, watched, probes, draws=self.draws)
            tensors = capture.tensors | watched.finish()
            if case.gradients != "none":
                tensors |= self._captured_gradients(watched, candidate)
        return Run(tensors, capture.facts, watched)

    def _linked(self, converted: Callable[..., Tensor]) -> ReferenceLink:
        """Give the candidate the reference's weights, each in the dtype and layout of its own."""
        _convert_buffers(self.candidate, converted)
        own = weights.parameters_of(self.candidate) | weights.buffers_of(self.candidate)
        forms = {name: converted(name, tensor, disturb=False) for name, tensor in own.items()}
        link = ReferenceLink(self.case, self.reference, self.candidate)
        for name, tensor in own.items():
            if tensor.layout is torch.strided:
                tensor.data = torch.empty_like(forms[name]).copy_(tensor.data)
        return link

    def _captured_gradients(self, watched: Watching, candidate: bool) -> dict[Key, Tensor | None]:
        """The gradients of tensors that a function uses without being given them, such as a global weight."""
        if not candidate:
            self._captured |= watched.captured
        return {
            Key(Kind.GRAD, f"of captured tensor {index} {list(tensor.shape)}"): tensor.grad
            for index, tensor in enumerate(self._captured.values())
            if id(tensor) in watched.captured
        }


def _opened(name: str, role: str, call: Any) -> tuple[nn.Module, Callable[..., Any]]:
    if isinstance(call, type) and issubclass(call, nn.Module | torch.autograd.Function):
        remedy = f"{call.__name__}(...)" if issubclass(call, nn.Module) else f"{call.__name__}.apply"
        raise CaseError(f"{name}: the {role} is the class {call.__name__}. Pass {remedy}.")
    if not callable(call):
        raise CaseError(
            f"{name}: the {role} is a {type(call).__name__}. Pass the function or module itself, not its result."
        )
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


@contextmanager
def _left_as_it_was(model: nn.Module, trial: Trial) -> Iterator[None]:
    """Put back a model's weights, and the caches that it or its arguments may fill in a run."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    held = [value for _, kept in attributes for name, value in kept.items() if name not in _MODULE_INTERNALS]
    arguments = trial.inputs.values() if isinstance(trial.inputs, Mapping) else trial.inputs
    snapshot = Snapshot((), (*held, *(value for value in arguments if not isinstance(value, Tensor))))
    try:
        with weights.borrowed(model, set()):
            yield
    finally:
        snapshot.restore()
        for now, kept in attributes:
            now.clear()
            now.update(kept)


def _convert_buffers(module: nn.Module, converted: Callable[..., Tensor]) -> None:
    for name, buffer in module.named_buffers():
        buffer.data = converted(name, buffer, disturb=False)


def _placed(trial: Trial, converted: Callable[..., Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """The inputs cut off from the user's graph, and those among them that take a gradient."""
    placed: dict[int, Tensor] = {}  # One tensor passed twice stays one tensor.
    leaves = {}

    def place(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in placed:
            once = unexpanded(tensor, tensor)
            values = converted(name, once, scale=trial.scales.get(name, 1.0))
            placed[id(tensor)] = values if once is tensor else values.expand_as(tensor)
            if tensor.requires_grad:
                leaves[name] = placed[id(tensor)].requires_grad_()
        return placed[id(tensor)]

    return map_tensors(place, trial.inputs), leaves
