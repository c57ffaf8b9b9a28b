"""Tells the traces that differ to no ill effect from those that lead to a wrong result."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from goldens.base.graphs import reached
from goldens.judge.blame import Layer
from goldens.run.hooks.flow import Flow, FlowNode
from goldens.spec.events import Event


def wrong_ancestors(
    nodes: Collection[FlowNode], parents: Mapping[Event, Collection[FlowNode]], is_right: Callable[[Event], bool]
) -> set[FlowNode]:
    """These nodes and all that they come from, as far back as the first right tensor on each way."""
    return set(
        reached(
            nodes,
            lambda node: parents.get(node, ()) if isinstance(node, Event) else (),
            lambda node: not (isinstance(node, Event) and is_right(node)),
        )
    )


def first_causes(
    layers: Sequence[Layer], flow: Flow, wrong_results: Collection[FlowNode]
) -> tuple[list[Layer], list[Event]]:
    """Mark the layers that are harmless, and give each wrong one that no other explains, in the order of the run.

    `wrong_results` are the sources of the results that failed.
    """
    wrong = {layer.event for layer in layers if not layer.finding.ok}
    right = {layer.event for layer in layers if layer.finding.ok and layer.finding.allowed < math.inf}
    # Zeros and integers may be right by chance, whatever went into them.
    telling = (event for event in right if flow.events[event].inexact and flow.events[event].norm)
    rejoined = wrong_ancestors([n for event in telling for n in flow.parents[event]], flow.parents, right.__contains__)
    spoiling = wrong_ancestors(wrong_results, flow.parents, right.__contains__)

    def descendants(starts: Collection[Event]) -> set[Event]:
        found = set(starts)
        for event, parents in flow.parents.items():
            if event not in right and not found.isdisjoint(parents):
                found.add(event)
        return found

    after_wrong = descendants(wrong)
    roots = [
        e for e, parents in flow.parents.items() if e in wrong and e in spoiling and after_wrong.isdisjoint(parents)
    ]
    # A table in another form reaches the results through each layer that a real fault has spoilt.
    roots = [event for event in roots if event not in rejoined] or roots
    if not roots:
        return list(layers), []
    harmless = {event for event in wrong - descendants(roots) if event in rejoined or not event.backward}
    return [replace(layer, harmless=layer.event in harmless) for layer in layers], roots
