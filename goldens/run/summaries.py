"""Reduces a run's tensors to the summaries that a golden stores."""

from collections.abc import Mapping

from torch import Tensor

from goldens.numerics.summary import WHOLE, Request, Summary, summarise_all
from goldens.spec import keys
from goldens.spec.keys import Key, Kind

BUCKETS = 256


TINY_BUCKETS = 16


def summarise_like(key: Key, tensor: Tensor | None, truth: Mapping[Key, Summary]) -> Summary:
    """Summarise a tensor in the form that the truth is stored in."""
    return reduced({key: tensor}, truth)[key]


def reduced(tensors: Mapping[Key, Tensor | None], truth: Mapping[Key, Summary]) -> dict[Key, Summary]:
    """Summarise tensors in the forms that the truth is stored in, with one read from their device."""

    def request(key: Key, tensor: Tensor | None) -> Request:
        known = truth.get(key)
        comparable = known is not None and tensor is not None and known.size == tensor.numel()
        # Tokens that end sooner or later are kept whole too, to tell where they first differ.
        comparable |= known is not None and key.kind == Kind.OUTPUT and not known.inexact and not known.buckets
        return Request(tensor, known.buckets if known and comparable else TINY_BUCKETS, _may_be_mask(key))

    return summarise_all({key: request(key, tensor) for key, tensor in tensors.items()})


def _may_be_mask(key: Key) -> bool:
    return key.kind in (Kind.INPUT, Kind.OUTPUT, Kind.BUFFER)


def as_truth(tensors: Mapping[Key, Tensor | None], budget: int | None) -> dict[Key, Summary]:
    """Results are stored whole while the budget lasts: outputs first, then the smallest."""
    sizes = {key: t.numel() for key, t in tensors.items() if t is not None and key.kind in keys.RESULTS}
    buckets, spent = {}, 0
    for key in sorted(sizes, key=lambda key: (key.kind != Kind.OUTPUT, sizes[key], key)):
        # A tensor no longer than its sketch is always stored whole.
        whole = budget is None or sizes[key] <= BUCKETS or spent + 8 * sizes[key] <= budget
        buckets[key] = WHOLE if whole else BUCKETS
        spent += 8 * sizes[key] * whole
    return summarise_all(
        {
            key: Request(tensor, buckets.get(key, TINY_BUCKETS), _may_be_mask(key), norm=True)
            for key, tensor in tensors.items()
        }
    )
