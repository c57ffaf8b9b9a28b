"""What the tests of the review tools share."""

import contextlib
import io
from dataclasses import replace
from functools import cache

from torch import nn

from goldens.__main__ import main
from goldens.judge.checked import FAILED, PASSED, Checked
from goldens.spec.lanes import Column, Lane
from goldens.verbs.check import check_lane
from suite.unit.support.cases import golden_of
from suite.unit.support.folders import WIDE, small_case
from suite.unit.support.projects import ProjectTest as ProjectTest

FP64, FP32, BF16 = (Lane("cpu", precision) for precision in ("fp64", "fp32", "bf16"))


@cache
def small_golden():
    return golden_of(small_case(dtypes=WIDE))


def with_bound(golden, column, key, factor):
    """The golden with one tolerance multiplied. A new column starts from its precision's."""
    column = Column.parse(column)
    bounds = dict(golden.tolerances[column.general])
    bounds[key] = bounds[key]._replace(distance=bounds[key].distance * factor)
    return replace(golden, tolerances=golden.tolerances | {column: bounds})


def checked(case, golden, lane=FP32):
    result = check_lane(case, golden, lane)
    return Checked(case.name, str(lane), PASSED if result.ok else FAILED, str(result), result)


def command(*arguments):
    """The exit status, stdout and stderr of `goldens ...`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


class Lambda(nn.Module):
    """A module whose forward is `function(self, x)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)
