"""Properties of a model that need no recorded truth, and so catch the bugs that were there from the start."""

from goldens.invariants.batch import BatchIndependent
from goldens.invariants.causal import Causal
from goldens.invariants.gradients import GradCheck
from goldens.invariants.invariant import Invariant
from goldens.invariants.padding import IgnoresPadding

__all__ = ["BatchIndependent", "Causal", "GradCheck", "IgnoresPadding", "Invariant"]
