"""A model in eval mode as it is deployed, under `torch.no_grad()`.

That run is an ordinary case with no gradients. It is held to the golden's outputs, unless it differed from them at
recording. It then has a truth of its own, whose keys are of the kind "no_grad".
"""

from dataclasses import replace

import numpy as np

from goldens.judge.golden import Golden
from goldens.spec import keys
from goldens.spec.case import Case
from goldens.spec.events import parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Precision


def has_no_grad_run(case: Case) -> bool:
    return case.rules.as_written and not case.train and case.gradients != "none"


def no_grad_excuse(precision: Precision) -> str:
    """The key in `Golden.excused` of a lane that cannot run under no_grad."""
    return f"{precision} under no_grad"


def no_grad_case(case: Case) -> Case:
    return replace(case, gradients="none")


def no_grad_golden(golden: Golden, own_truth: bool = True) -> Golden:
    """What the run under no_grad is held to. Without `own_truth`, that is the outputs even if it has one."""
    own = golden.of_kind(Kind.NO_GRAD) if own_truth else {}
    names = {key: key for key in golden.of_kind(*keys.SETUP)}
    if own:  # The traces, segments and fingerprints are those of another path.
        names |= {key: Key(Kind.OUTPUT, key.name) for key in own}
        golden = replace(golden, segments={}, fingerprints=np.empty(0))
    else:
        forward = (key for key in golden.of_kind(Kind.TRACE) if (event := parse_trace(key)) and not event.backward)
        names |= {key: key for key in (*golden.of_kind(Kind.OUTPUT), *forward)}
    return replace(golden.with_keys(names.get), options=replace(golden.options, gradients="none"))


def with_no_grad_truth(golden: Golden, measured: Golden) -> Golden:
    """The golden with the outputs of `measured`, and their tolerances, as its truth under no_grad."""
    own = measured.with_keys(lambda key: Key(Kind.NO_GRAD, key.name) if key.kind == Kind.OUTPUT else None)
    dtypes = {each: known | own.output_dtypes.get(each, {}) for each, known in golden.output_dtypes.items()}
    return replace(golden.with_tensors(own.tensors, own.tolerances), output_dtypes=dtypes)


def with_no_grad_tolerances(golden: Golden, held: Golden) -> Golden:
    """The golden with the tolerances that the outputs have in `held`, which came from `no_grad_golden`."""
    kind = Kind.NO_GRAD if golden.of_kind(Kind.NO_GRAD) else Kind.OUTPUT
    own = held.with_keys(lambda key: Key(kind, key.name) if key.kind == Kind.OUTPUT else None).tolerances
    return replace(golden, tolerances={column: known | own[column] for column, known in golden.tolerances.items()})
