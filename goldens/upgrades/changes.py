"""What changed in a model's structure, in words."""

from collections import defaultdict
from collections.abc import Sequence

from goldens.upgrades.paired_run import PairedRun
from goldens.upgrades.pairs import Pair
from goldens.upgrades.search import PairingSearch
from goldens.upgrades.units import pattern_of


def describe_changes(search: PairingSearch, trial: PairedRun, known: Sequence[str]) -> list[str]:
    """A line for each change of the outputs and the weights, which a model's layers share. `known` are the check's."""
    pairs, outputs, recorded = trial.translation.pairs, trial.output_pairs, trial.recorded_outputs
    lines = [f"{old} is now {new}" for old, new in outputs.items() if old != new]
    for key in (key for key in recorded if key not in outputs):
        told = (line for line in known if line.startswith(f"{key} "))
        lines.append(next(told, f"{key} has another shape or kind") if key in trial.outputs else f"{key} is gone")
    lines += [f"{key} is new" for key in trial.outputs if key not in outputs.values() and key not in recorded]
    sources: dict[str, list[Pair]] = defaultdict(list)
    for pair in (pair for pair in pairs if pair.old.name not in trial.translation.unchanged):
        sources[pair.new.name].append(pair)
    lines += [_regrouping(name, own) for name, own in sources.items()]
    olds, news = {pair.old.name for pair in pairs}, {pair.new.name for pair in pairs}
    lines += [f"weight {name} is gone" for name in search.recorded if name not in olds]
    lines += [f"weight {name} is new" for name in search.present.shapes if name not in news]
    alike: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        alike[" ".join(map(pattern_of, line.split(" ")))].append(line)
    return [pattern if len(own) > 1 else own[0] for pattern, own in alike.items()]


def _regrouping(name: str, pairs: list[Pair]) -> str:
    first = pairs[0]
    is_stack = len(pairs) > 1 and first.new.index is not None
    olds = " and ".join(dict.fromkeys(pattern_of(pair.old.name) if is_stack else pair.old.name for pair in pairs))
    ways = {
        "stacked": is_stack,
        "joined": first.new.span is not None,
        "split": first.old.span is not None or first.old.index is not None,
        "transposed": first.old.transposed or first.new.transposed,
    }
    how = " and ".join(word for word, applies in ways.items() if applies)
    return f"weight {name} was {olds} ({how or ('reshaped' if olds == name else 'renamed')})"
