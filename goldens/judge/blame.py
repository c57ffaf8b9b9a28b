"""Names the module in which a run first left the golden."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, dropwhile

from goldens.judge.compare import Finding, finding
from goldens.judge.golden import Golden, Tolerances
from goldens.numerics.summary import Summary
from goldens.spec.events import Call, Crossing, Event
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import parts_of


@dataclass(frozen=True)
class Layer:
    """One traced event, judged."""

    event: Event
    finding: Finding
    harmless: bool = False
    """Whether it differs to no ill effect, as when a factor has moved from one module into the next."""


def judged_layers(golden: Golden, tolerances: Tolerances, events: Mapping[Event, Summary], shapes: bool) -> list[Layer]:
    """The events that both runs have, in this run's order. With `shapes`, only a change of shape counts."""
    layers = []
    for event, found in events.items():
        truth = golden.tensors.get(event.key)
        if truth is None:
            continue
        if shapes:
            layers.append(Layer(event, Finding(event.key, 0.0 if truth.shape == found.shape else math.inf, 0.0)))
        elif truth.shape == found.shape and truth.inexact == found.inexact:
            layers.append(Layer(event, finding(event.key, truth, found, tolerances[event.key])))
    return layers if shapes else _with_reordered_calls(golden, tolerances, events, layers)


def _with_reordered_calls(
    golden: Golden, tolerances: Tolerances, events: Mapping[Event, Summary], layers: list[Layer]
) -> list[Layer]:
    """Excuse calls that only changed places, as when a model loops over a set.

    Each recorded call excuses at most one, so a call that merely repeats another stays wrong.
    """
    taken = {layer.event.key for layer in layers if layer.finding.ok}

    def as_another_call(event: Event) -> Finding | None:
        for index in count():
            key = replace(event, call=replace(event.call, index=index)).key
            if key not in golden.tensors:
                break
            if key not in taken:
                other = finding(event.key, golden.tensors[key], events[event], tolerances[key])
                if other.ok and other.allowed < math.inf:
                    taken.add(key)
                    return other
        return None

    return [
        layer if layer.finding.ok else Layer(layer.event, as_another_call(layer.event) or layer.finding)
        for layer in layers
    ]


def first_to_differ(layers: Sequence[Layer]) -> tuple[str, Event] | None:
    """Return the module to blame: the module itself for a wrong output, its caller for a wrong input."""
    produced = {(layer.event.call, layer.event.backward) for layer in layers if layer.event.produced}
    spoilt = {
        (layer.event.call, layer.event.backward) for layer in layers if layer.event.produced and not layer.finding.ok
    }
    for layer in layers:
        event = layer.event
        if layer.finding.ok or layer.harmless:
            continue
        if event.produced:
            return event.call.module, event
        # An argument that changed and changes nothing, such as a mask in another form, is a refactoring.
        if event.backward or (event.call, False) not in produced - spoilt:
            return event.call.caller, event
    return None


def heals(layers: Sequence[Layer]) -> bool:
    """Whether the first trace that differs lies inside a module call that still gives the recorded results."""
    if (first := first_to_differ(layers)) is None:
        return False
    module, event = first
    around = {".".join(parts_of(module)[:depth]) for depth in range(len(parts_of(module)) + 1)}
    calls: dict[str, Call] = {}
    for layer in dropwhile(lambda layer: layer.event != event, layers):
        if layer.event.produced and layer.event.backward == event.backward and layer.event.call.module in around:
            calls.setdefault(layer.event.call.module, layer.event.call)
    results = [layer for layer in layers if layer.event.produced and layer.event.backward == event.backward]
    return any(all(layer.finding.ok for layer in results if layer.event.call == call) for call in calls.values())


def owner(names: Collection[str], called: Collection[str]) -> str | None:
    """The innermost called module that holds all these weights or buffers."""
    if not names:
        return None
    paths = [name.split(".")[:-1] for name in names]
    for depth in range(min(map(len, paths)), 0, -1):
        module = ".".join(paths[0][:depth])
        if module in called and all(path[:depth] == paths[0][:depth] for path in paths):
            return module
    return ""


def blame(layers: Sequence[Layer], findings: Sequence[Finding]) -> str | None:
    """The module in which the run first differs, or None if the traces cannot tell."""
    first = first_to_differ(layers)
    if first:
        return first[0]
    if not layers:
        return None
    failed = [finding.key for finding in findings if not finding.ok]
    if any(key.kind not in (Kind.GRAD, Kind.BUFFER) for key in failed):
        return None
    # Nothing that crossed a boundary changed, so a module got its own weight's gradient or its own buffer wrong.
    called = {layer.event.call.module for layer in layers}
    names = [key.name for key in failed]
    owners = [owner([name], called) for name in names]
    return owners[0] if len(set(owners)) == 1 else owner(names, called)


def blame_by_reference(
    layers: Sequence[Layer], findings: Sequence[Finding], users: Mapping[str, Sequence[str]]
) -> str | None:
    """`blame` for findings that carry the reference's names. `users` gives the model's names for each."""
    if first := first_to_differ(layers):
        return first[0]
    failed = [finding for finding in findings if not finding.ok]
    if any(finding.key.name not in users for finding in failed):
        return None
    renamed = [
        replace(finding, key=Key(finding.key.kind, name)) for finding in failed for name in users[finding.key.name]
    ]
    culprit = blame(layers, renamed)
    # The traces are the model's own, and may hold a fault. A module is known to have received the right gradient
    # only if it handed one on, to tensors that match the reference's.
    handed_on = {layer.event.call.module for layer in layers if layer.event.phase == Crossing.GRAD_RETURNED}
    return culprit if culprit in handed_on else None
