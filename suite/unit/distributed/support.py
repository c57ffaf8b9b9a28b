import tempfile
from functools import cache
from pathlib import Path

import goldens
from goldens.harness.cases.classes import declared_by
from goldens.spec.lanes import Lane
from goldens.store.files import load


@cache
def recorded(owner, variant):
    with tempfile.TemporaryDirectory() as folder:
        goldens.record(declared_by(owner)[variant].case, Path(folder, "golden.h5"))
        return load(Path(folder, "golden.h5"))


def checked(owner, via, precision="fp32", variant=0, against=None):
    checks = declared_by(owner)[variant].checks
    check = next(check for check in checks if (check.lane, check.via) == (Lane("cpu", precision), via))
    return check.run(recorded(against or owner, variant))
