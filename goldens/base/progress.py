"""Shows on a terminal how far a long recording or check has come."""

import sys

from goldens.base.wording import printable


def announce(line: str) -> None:
    """Say something that should not wait for the result, whether or not stderr is a terminal."""
    print(printable(line), file=sys.stderr, flush=True)
