"""The place of a fault in words: its source line, and its elements in a tensor."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from goldens.base.wording import module_label
from goldens.judge.elements import WrongElements
from goldens.judge.outcome import Outcome

_LONGEST_TEXT = 110
_MOST_RANGES = 4


def culprit_words(outcome: Outcome) -> str:
    """The end of a headline, such as " in blocks.0 (call 2)"."""
    if outcome.culprit is None:
        return ""
    return f" in {module_label(outcome.culprit)}" + (f" (call {outcome.call + 1})" if outcome.call else "")


def source_lines(outcome: Outcome) -> list[str]:
    source = outcome.source
    if source is None:
        return []
    text = source.text if len(source.text) <= _LONGEST_TEXT else f"{source.text[: _LONGEST_TEXT - 3]}..."
    lines = [f"{outcome.location}: {source.what} {outcome.operation}", f"    {text}".rstrip()]
    caller = source.caller and f"called from {source.caller}"
    last_right = (
        source.last_right and f"if that line is right, look between it and {source.last_right}, which made its argument"
    )
    return list(filter(None, [*lines, caller, last_right, source.doubt]))


def describe_elements(wrong: WrongElements) -> str:
    found, expected = _told_apart(wrong.found, wrong.expected)
    words = f"worst element of {wrong.key}: {list(wrong.index)} is {found}, recorded as {expected}"
    if not wrong.confined:
        return words
    return f"{words}; errors lie only in {slices_of(wrong.confined, len(wrong.index))}"


def slices_of(confined: Mapping[int, Sequence[int]], dims: int) -> str:
    """Some indices of some dimensions, such as "[:, 3:6]"."""
    return f"[{', '.join(_ranges(confined[dim]) if dim in confined else ':' for dim in range(dims))}]"


def _told_apart(*numbers: float | complex) -> list[str]:
    """The numbers with at least six digits, and with two more than it takes to see that they differ."""
    if all(isinstance(number, int) for number in numbers):
        return list(map(str, numbers))
    digits = next((n for n in range(4, 16) if len({f"{number:.{n}g}" for number in numbers}) > 1), 15)
    return [f"{number:.{digits + 2}g}" for number in numbers]


def _ranges(indices: Sequence[int]) -> str:
    """[3] is "3", [3, 4, 5] is "3:6", and [0, 3, 4] is "(0, 3:5)"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs]
    if len(words) == 1:
        return words[0]
    return f"({', '.join(words[:_MOST_RANGES] + ['...'] * (len(words) > _MOST_RANGES))})"
