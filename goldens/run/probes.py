"""Probes: things that are attached to a built model for one run, to watch it or to change it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from goldens.run.dispatch.modes import Args, Intercept, Kwargs
from goldens.run.dispatch.precision import ChoiceWatch, FastHalfProducts
from goldens.run.subject import weights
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


class Survey(Probe):
    """Finds out what recording must know about a model that it has not seen before."""

    watches_draws = True
    _watch: ChoiceWatch | None = None
    strays = 0
    """How many parameters the outputs depend on that the model does not hold."""

    def during_forward(self) -> AbstractContextManager[Any]:
        self._watch = ChoiceWatch()
        return self._watch

    @property
    def chose(self) -> bool:
        """Whether the model acts on the rank of floating values, as expert routing does."""
        return self._watch is not None and self._watch.chose

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self.strays = weights.count_strays(subject.module, roots.values())


class FastHalf(Probe):
    """Computes half-precision matrix products in fp32 and rounds them, which many CPUs do far faster."""

    before_modes = True

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with FastHalfProducts():
            yield subject


class FastHalfBackward(Probe):
    """As FastHalf, but for the backward pass's matrix products alone, which take a CPU nearly all of a run's time.

    The CPU's own kernel also sums in fp32 and rounds once, so the run is as accurate as ever.
    """

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        with ExitStack() as self._stack:
            yield subject

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self._stack.enter_context(FastHalfProducts(convolutions=False))

    def after_backward(self) -> None:
        self._stack.close()
