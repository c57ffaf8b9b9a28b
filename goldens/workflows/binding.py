"""Makes a case run the way that it did when its golden was recorded."""

from goldens.judge.golden import Golden
from goldens.spec.case import Case, RecordedCase


def bound(case: Case, golden: Golden) -> tuple[Case, Golden]:
    """The case, seeded as its golden was, and the golden that it is held to. Binding twice changes nothing."""
    return RecordedCase.of(case, golden.options.seeding, golden.options.seed_names), golden
