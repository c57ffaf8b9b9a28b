"""Finds the widths that a reference cuts in two, as a rotary embedding does. At an odd one, it would mean nothing."""

from typing import Any

from goldens.run.dispatch.modes import Args, Kwargs, bind, name_of, tensors_in
from goldens.run.probes import KernelProbe

_CUTS = frozenset({"slice", "split", "split_with_sizes"})


class HalvedWidths(KernelProbe):
    """After a run, `widths` holds the sizes of the dimensions that it took one half of."""

    def __init__(self) -> None:
        self.widths: set[int] = set()

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        cuts = name_of(func) in _CUTS and bind(func, args, kwargs).get("step", 1) == 1
        for part in tensors_in(result) if cuts else ():
            self.widths.update(
                whole for whole, size in zip(args[0].shape, part.shape, strict=True) if whole == 2 * size
            )
        return result
