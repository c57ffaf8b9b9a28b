"""Probes: things that are attached to a built model for one run, to watch it or to change it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from goldens.run.dispatch.modes import Args, Intercept, Kwargs
from goldens.run.executors.eager import Forward
from goldens.run.subject.builder import Subject
from goldens.spec.keys import Key


class Probe:
    """The base of every probe. It does nothing, so a subclass overrides only what it needs.

    A model that raises may be built and run again, so `attached` must start afresh.
    """

    needs_eager = True
    """Whether the run must be eager. A run that gives a lane's verdict has no such probe, unless the lane is fp64."""
    before_modes = False
    """Attach it before the run's dispatch modes start. A mode that it enters then sits closest to the kernels."""
    watches_draws = False
    """Run with portable randomness, even if the model is not known to draw random numbers."""

    def attached(self, subject: Subject) -> AbstractContextManager[Subject]:
        """Attach to the model for the whole run, and give the subject that is to be run."""
        return nullcontext(subject)

    def during_forward(self) -> AbstractContextManager[Any]:
        """A context that surrounds the forward pass only."""
        return nullcontext()

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        """Called with the outputs that the backward pass will start from."""

    def after_backward(self) -> None:
        """Called when the backward pass has ended."""

    def note_gradient(self, key: Key, gradient: Tensor) -> None:
        """Called with a large gradient that is about to be freed, so that the results will not hold it."""

    def after_run(self, subject: Subject, results: Mapping[Key, Tensor | None], forward: Forward) -> None:
        """Called with the run's results, once every probe has been detached."""

    def extra_outputs(self) -> dict[Key, Tensor | None]:
        """What it saw that is to be judged along with the run's own results."""
        return {}


class KernelProbe(Probe):
    """A probe that sits next to the kernels, below the run's own modes, and runs each operation itself."""

    before_modes = True

    def begin(self) -> None:
        """Forget any earlier run."""

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run one operation, and return its result. `self.mode.call` also looks inside a custom operator."""
        raise NotImplementedError

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.begin()
        self.mode = Intercept(self.handle)
        try:
            with self.mode:
                yield subject
        finally:
            del self.mode  # It holds this probe, which may hold the run's tensors.


class Eager(Probe):
    """Makes a run eager, even where the model compiles code of its own."""
