"""The kinds of case."""

from goldens.loops.recorder import LoopRecorder
from goldens.recording.models import ModelRecorder
from goldens.recording.recorder import Recorder
from goldens.spec.case import Case


def kind_of(case: Case) -> type[Recorder]:
    """The class that records a case. Its `checker` checks it."""
    return LoopRecorder if case.loop else ModelRecorder
