"""Runs a model that decodes so that every lane chooses the same tokens, and the scores behind them are judged."""

from collections.abc import Mapping
from functools import partial

from goldens.capture.decoding import ScoreGuide, Scores, ScoreWatch
from goldens.capture.probes import Probe
from goldens.capture.run import execute
from goldens.capture.subject import Subject, with_subject
from goldens.capture.user_code import attempt
from goldens.numerics.summary import Summary
from goldens.spec.case import Case
from goldens.spec.decoding import scores_key
from goldens.spec.keys import Key
from goldens.spec.lanes import FP32, FP64, Lane


def score_probe(case: Case, lane: Lane, truth: Mapping[Key, Summary], *, draws: bool, reference: bool) -> Probe:
    """The probe that gives a run's scores. In a lane below the truth's, this costs a run in a wider one.

    The wider run's scores are not taken from the golden, which holds only sketches of a large vocabulary's.
    """

    def scores_of(subject: Subject) -> Scores | None:
        watch = ScoreWatch()
        execute(subject, probes=[watch], draws=draws)
        return watch.scores

    for precision in (FP64, FP32) if truth[scores_key(0)].dtype == "float64" else (FP32,):
        if precision == lane.precision:
            break
        wider = Lane(lane.device, precision)
        scores = attempt(case, partial(with_subject, case, wider, scores_of, reference=reference))
        if isinstance(scores, Scores):
            return ScoreGuide(scores)
    return ScoreWatch()
