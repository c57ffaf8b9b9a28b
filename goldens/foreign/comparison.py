"""The steps of `compare`: pair the tensors, judge each segment, and say what was left out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from goldens.base.errors import GoldenError
from goldens.base.wording import counted, some_of
from goldens.foreign.dtypes import narrowest_exact, stored_dtype, wrong_dtype
from goldens.foreign.keys import hold_named, hold_outputs
from goldens.foreign.nearest import nearest
from goldens.foreign.pairing import Pairing
from goldens.foreign.result import PortResult, Row
from goldens.foreign.rows import judged_rows
from goldens.foreign.sites import Site
from goldens.foreign.survey import Surveyor
from goldens.foreign.tokens import refuse_other_tokens
from goldens.foreign.trials import complete
from goldens.foreign.unproven import place_unproven
from goldens.spec.case import Case
from goldens.spec.lanes import precision_of
from goldens.tolerance.constants import PORT_CLOSE

_UNRELATED = 0.5
"""A tensor that is this far from its site, relative to the norm, has little in common with it."""


def compared(case: Case, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> PortResult:
    usable = {name: tensor for name, tensor in tensors.items() if tensor.numel() and not tensor.is_complex()}
    pairing, misshapen = paired(Surveyor(case, dtype, usable))
    rows = judged_rows(pairing, misshapen)
    while pairing.drop_idle([row.name for row in rows if not row.ok and row.name in pairing.pairs]):
        misshapen |= hold_outputs(pairing)
        pairing.follow()
        rows = judged_rows(pairing, misshapen)
    if not rows:
        raise _nothing_paired(pairing)
    _check_dtype(pairing, rows)
    unpaired = [name for name in tensors if name not in pairing.pairs and name not in misshapen]
    outputs = pairing.survey.outputs
    missing = [site for site in outputs if site.name not in pairing.claimed and site not in misshapen.values()]
    notes = _notes(pairing, rows, missing)
    return PortResult(case.name, str(precision_of(dtype)), rows, unpaired, len(missing) < len(outputs), notes)


def paired(surveyor: Surveyor) -> tuple[Pairing, dict[str, Site]]:
    """Pair a port's tensors. Also gives those that are meant for one of the results, and do not have its shape."""
    pairing = Pairing(surveyor, surveyor())
    misshapen = hold_named(pairing)
    pairing.take_close()
    if pairing.left and surveyor.case.gradients != "none" and _has_gradients(surveyor, pairing):
        pairing = Pairing(surveyor, surveyor())
        misshapen = hold_named(pairing)
        pairing.take_close()
    complete(pairing)
    agreed = bool(pairing.computed)
    misshapen |= hold_outputs(pairing)
    pairing.follow()
    place_unproven(pairing)
    if not agreed and pairing.left and not any(tensor.isnan().any() for tensor in surveyor.tensors.values()):
        raise _nothing_paired(pairing)
    refuse_other_tokens(pairing)
    return pairing, misshapen


def _has_gradients(surveyor: Surveyor, pairing: Pairing) -> bool:
    """Whether some of the tensors that are left are gradients. If so, every later run has a backward pass."""
    surveyor.backward = True
    survey = surveyor.attempt(pairing.computed)
    surveyor.backward = survey is not None and (
        any("grad" in name.lower() for name in pairing.left)
        or bool(pairing.most_alike([s for s in survey.sites.values() if s.backward and s.boundary], survey))
    )
    return surveyor.backward


def _nothing_paired(pairing: Pairing) -> GoldenError:
    given = len(pairing.pairs) - len(pairing.computed)
    apart = f", apart from {counted(given, 'weight or input')}" if given else ""
    return GoldenError(
        f"{pairing.surveyor.case.name}: none of the port's tensors is like a value that the torch model computes"
        f"{apart}. Run the port on the inputs and weights that goldens.dump or `goldens dump` gives for this case, "
        "and save its output and some of its layers' outputs whole."
    )


def _check_dtype(pairing: Pairing, rows: list[Row]) -> None:
    """Raise if the port ran in another dtype. A wider one would have bugs pass as rounding."""
    case, stated = pairing.surveyor.case, pairing.surveyor.dtype
    tensors = {row.name: pairing.survey.tensors[row.name] for row in rows}
    epsilon, stored = torch.finfo(stated).eps, stored_dtype(tensors.values())
    is_other = stored != stated and any(tensor.dtype == stored for tensor in tensors.values())
    if is_other and stored.itemsize <= stated.itemsize:
        raise wrong_dtype(case.name, stated, f"its tensors are {precision_of(stored)}", stored)
    if stored == stated and all(row.ok for row in rows):
        return
    exact = [dtype for tensor in tensors.values() if (dtype := narrowest_exact(tensor))]
    finest = min(exact, key=lambda dtype: torch.finfo(dtype).eps, default=stated)
    if torch.finfo(finest).eps > epsilon and not all(row.ok for row in rows):
        raise wrong_dtype(case.name, stated, f"all of its values are {precision_of(finest)} numbers", finest)
    # NumPy widens fp32 to fp64 unasked, and fp32's tolerances hide next to nothing.
    if stated.itemsize == 2 and torch.finfo(finest).eps < epsilon and 2 * exact.count(finest) > len(exact):
        if finest.itemsize == 2:
            raise wrong_dtype(case.name, stated, "its values are fp16 numbers", finest)
        close = PORT_CLOSE[4] * torch.finfo(torch.float32).eps
        if 2 * len(nearest(Surveyor(case, torch.float32, tensors)(), list(tensors), close)) > len(tensors):
            raise wrong_dtype(case.name, stated, "its values are as exact as fp32", torch.float32)


def _notes(pairing: Pairing, rows: list[Row], missing: list[Site]) -> list[str]:
    survey, notes = pairing.survey, list(pairing.notes)
    if missing:
        names = some_of([site.describe() for site in missing], 3)
        notes.append(f"Not among the port's tensors, so not judged: the model's {names}.")
    for name, site in list(pairing.aside.items())[:5]:
        if name not in pairing.pairs and site in survey.sites and survey.sites[site].boundary:
            notes.append(f"{name} resembles {survey.sites[site].describe()}, but later tensors do not follow from it.")
    if survey.padding:
        notes.append(f"The positions that {survey.padding.name} marks as padding were not compared.")
    if survey.narrow:
        notes.append(f"The torch model's own run is not all fp64: it runs {survey.narrow}.")
    first = pairing.pairs.get(rows[0].name)
    if not rows[0].ok and not rows[0].mistake and first and survey.distance(first) > _UNRELATED:
        notes.append("The very first tensor is far off. Check that the port ran on the dump's inputs and weights.")
    if any(row.gradient and not row.ok for row in rows) and not pairing.surveyor.case.loss:
        notes.append("The case has no loss(), so backward must start from the dump's upstream gradients (--upstream).")
    return notes
