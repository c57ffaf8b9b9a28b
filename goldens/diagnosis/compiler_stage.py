"""Narrows a fault that only torch.compile shows to one of its stages, and to a module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from goldens.diagnosis.partly_compiled import BACKENDS, INDUCTOR, PartlyCompiled, module_tree
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.run.runner import Runner
from goldens.run.subject.builder import with_subject
from goldens.run.subject.weights import plain_name
from goldens.run.user_code import CannotRun
from goldens.spec.lanes import Lane

_STAGES = {
    "eager": "it also fails with backend='eager', so the fault is in graph capture (Dynamo), "
    "or in code that asks whether it is being compiled",
    "aot_eager": "backend='eager' passes and 'aot_eager' fails, so the fault is in AOTAutograd's tracing, "
    "or in a custom operator's schema or fake kernel",
    INDUCTOR: "backend='eager' and 'aot_eager' pass, so the fault is in Inductor's code",
}
_LATER_CALLS = (
    "the first compiled call passes and the third fails, so the model keeps state in a global, "
    "or a CUDA graph replays stale memory"
)
_MOST_TRIALS = 16
"""Each trial compiles afresh."""


class _Unknown(Exception):
    """A trial could not run, or there have been too many."""


def compiled_fault(run: Runner, golden: Golden, lane: Lane, find_module: bool) -> tuple[list[str], str | None]:
    """Return a note that names the stage at fault, and the innermost module that fails when it alone is compiled."""
    trials = 0

    def fails(backend: str, modules: Sequence[str]) -> bool:
        nonlocal trials
        trials += 1
        partly = run.through(PartlyCompiled(backend, modules))
        if trials > _MOST_TRIALS or isinstance(found := partly.attempt(lane), CannotRun):
            raise _Unknown
        return not compare(golden, lane, found).ok

    try:
        backend = next((backend for backend in BACKENDS if fails(backend, [""])), None)
    except _Unknown:
        return [], None
    if backend is None:
        return [_LATER_CALLS], None
    module = _innermost(partial(fails, backend), with_subject(run.case, lane, module_tree)) if find_module else None
    return [_STAGES[backend]], module and plain_name(module)


def _innermost(fails: Callable[[Sequence[str]], bool], tree: Mapping[str, Sequence[str]]) -> str | None:
    """Bisect each level of the tree. Gives None if nothing was learnt."""
    module = None
    try:
        while group := tree.get(module or "", ()):
            if not fails(group):
                break
            confirmed = True
            while len(group) > 1:
                half = len(group) // 2
                confirmed = fails(group[:half])
                group = group[:half] if confirmed else group[half:]
            if not confirmed and not fails(group):  # It takes several of them to fail.
                return module
            module = group[0]
    except _Unknown:
        return module
    return module or ""
