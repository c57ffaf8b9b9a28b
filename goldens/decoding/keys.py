"""The keys under which a golden holds the scores that a model chose its tokens from."""

from collections.abc import Collection

from goldens.spec.keys import Key, Kind

CHOICES = frozenset({"argmax", "max", "topk", "sort", "multinomial"})
"""The operations that choose a token."""
_PREFIX = "(scores)."


def scores_key(index: int) -> Key:
    """The key of the scores behind the choice of this index, counted from the first new token."""
    return Key(Kind.OUTPUT, f"{_PREFIX}{index}")


def is_scores(key: Key) -> bool:
    return key.kind == Kind.OUTPUT and key.name.startswith(_PREFIX)


def decodes(keys: Collection[Key]) -> bool:
    """Whether these are the keys of a model that was seen to choose tokens from scores."""
    return scores_key(0) in keys
