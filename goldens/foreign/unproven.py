"""Places the tensors that are like no site, where no later tensor can tell and leaving them out could hide a bug."""

from itertools import pairwise

from goldens.foreign.pairing import Pairing
from goldens.foreign.survey import Pair
from goldens.tolerance.constants import SMALL


def place_unproven(pairing: Pairing) -> None:
    """Pair the first tensor of NaNs, the first stray of a port with no output, and gradients, by shape and place."""
    if pair := _first_nan(pairing) or _first_of_a_part(pairing):
        pairing.hold(pair)
    while pair := _stray_gradient(pairing):
        pairing.hold(pair)
    pairing.follow()


def _first_nan(pairing: Pairing) -> Pair | None:
    survey = pairing.survey
    broken = [name for name in pairing.left if survey.tensors[name].isnan().any()]
    inner = (survey.overlap(pair) for pair in pairing.computed if pair.name not in pairing.held)
    if not broken or any(overlap and overlap.broken for overlap in inner):
        return None
    sites = [site for site in pairing.open_sites() if site.boundary and not site.backward]
    fits = ((site, name) for site in sites for name in broken)
    if _saves_in_order(pairing):
        fits = ((site, name) for name in broken for site in sites)
    return next((Pair(name, site.name, layout) for site, name in fits for layout in survey.layouts(name, site)), None)


def _saves_in_order(pairing: Pairing) -> bool:
    sites, pairs = pairing.survey.sites, pairing.pairs
    orders = [sites[pairs[n].site].order for n in pairing.survey.tensors if n in pairs and pairs[n].site in sites]
    return sum(before > after for before, after in pairwise(orders)) <= len(orders) // 10


def _first_of_a_part(pairing: Pairing) -> Pair | None:
    """With no output among the tensors, nothing vouches for the last ones."""
    survey = pairing.survey
    if any(site.name in pairing.claimed for site in survey.outputs):
        return None
    sites = [site for site in pairing.open_sites() if site.boundary and not site.backward]
    names = [name for name in pairing.left if survey.tensors[name].numel() >= SMALL and name not in pairing.aside]
    return next(iter(pairing.guesses(sites, names)), None)


def _stray_gradient(pairing: Pairing) -> Pair | None:
    """Nothing is computed from a weight's gradient, so only its shape tells that a tensor is one."""
    if not pairing.surveyor.backward or not pairing.left:
        return None
    sites = [site for site in pairing.open_sites() if site.backward and site.keys]
    return next(iter(pairing.guesses(sites, [name for name in pairing.left if name not in pairing.aside])), None)
