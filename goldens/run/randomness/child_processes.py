"""Give a spawned process the random draws that a forked one has.

A forked process, such as a DataLoader's worker on Linux, inherits the portable stream, the default dtype and the
global generators. Under spawn and forkserver it inherits none of them, so the same dataset would give other samples.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import numpy as np
import torch

Draws = Callable[[], AbstractContextManager[Any]]
"""A module-level function, such as `portable_randomness`, whose context makes torch's draws portable."""

_UNTIL_EXIT = ExitStack()


@contextmanager
def inherited_by_children(draws: Draws) -> Iterator[None]:
    """Make every process that this thread starts inside the block run under `draws`, whatever its start method.

    The block must itself run under `draws`, which is how a forked process gets it.
    """
    start, thread = BaseProcess.start, threading.get_ident()

    # The loader may be hidden in a generator or a wrapper, so the one place that sees every worker is start().
    def start_with_handover(process: BaseProcess) -> None:
        if threading.get_ident() == thread:
            # Added last, it is unpickled last: the child has imported the user's modules by then, as the parent had.
            vars(process)["goldens_handover"] = _Handover(draws)
        start(process)

    with mock.patch.object(BaseProcess, "start", start_with_handover):
        yield


class _Handover:
    """Sets a child up when it is unpickled there. Fork pickles nothing, so under fork it does nothing."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    def __reduce__(self) -> tuple[Any, ...]:
        # Python's own generator is left out, since it is reseeded after a fork too.
        torch_state = torch.get_rng_state().numpy().tobytes()
        return _take_over, (self.draws, torch.get_default_dtype(), torch_state, np.random.get_state())


def _take_over(draws: Draws, dtype: torch.dtype, torch_state: bytes, numpy_state: Any) -> None:
    torch.set_default_dtype(dtype)
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
    np.random.set_state(numpy_state)
    _UNTIL_EXIT.enter_context(draws())
    _UNTIL_EXIT.enter_context(inherited_by_children(draws))
