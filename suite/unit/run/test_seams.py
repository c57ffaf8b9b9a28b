"""A new way to run a model, and a new thing to attach to one, each need only a subclass. Both are defined here."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from goldens.run.executors.eager import Executor
from goldens.run.probes import Probe
from goldens.run.runner import Runner
from goldens.spec.lanes import FP32, Lane
from goldens.verbs.check import check_lane
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case

LANE = Lane("cpu", FP32)


class RowByRow(Executor):
    name = "row by row"

    def __init__(self, rows=slice(None)):
        self.rows = rows

    def prepared(self, subject):
        return replace(subject, call=lambda batch: torch.stack([subject.call(row) for row in batch][self.rows]))


class Diary(Probe):
    def __init__(self):
        self.entries = []

    @contextmanager
    def attached(self, subject):
        with subject.module[2].register_forward_hook(lambda *_: self.entries.append("tanh")):
            yield subject
        self.entries.append("detached")

    def after_forward(self, subject, roots):
        self.entries.append(("forward", subject.module[0].weight.grad is not None))
        self.weight = subject.module[0].weight

    def after_backward(self):
        self.entries.append(("backward", self.weight.grad is not None))


class Seams(CoreTest):
    def test_a_new_executor_is_judged_and_named(self):
        golden = self.record(small_case())
        self.assertEqual(str(check_lane(small_case(), golden, LANE, RowByRow())), "Small [cpu fp32 row by row]: ok")
        reversed_rows = check_lane(small_case(), golden, LANE, RowByRow(slice(None, None, -1)))
        self.assertEqual(reversed_rows.verdict, "math")

    def test_a_new_probe_sees_each_moment_of_a_run(self):
        diary = Diary()
        Runner(small_case())(LANE, diary)
        self.assertEqual(diary.entries, ["tanh", ("forward", False), ("backward", True), "detached"])
