"""What a loop with `same_as=` may do in another way than the loop that it is held to."""

from collections import defaultdict
from collections.abc import Mapping

from goldens.judge.compare import Finding
from goldens.judge.golden import Golden, Tolerances
from goldens.loops.departure import GONE, NEW, tensor_finding
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key
from goldens.spec.loop_keys import Part, StepKey, part_of, step_key


def of_equal_loop(
    findings: list[Finding], golden: Golden, tolerances: Tolerances, found: Mapping[Key, Summary]
) -> list[Finding]:
    """The findings that count. It may yield less than the other loop, or yield the same values under other names."""
    new: dict[str, list[Key]] = defaultdict(list)
    for finding in findings:
        if part_of(finding.key) == Part.YIELD and finding.remark == NEW:
            new[step_key(finding.key).name].append(finding.key)
    names = {step_key(key).name for key in golden.tensors if part_of(key) == Part.YIELD}

    def equals(key: Key, name: str) -> bool:
        other = StepKey(step_key(key).step, Part.YIELD, name).key
        return other in golden.tensors and tensor_finding(other, golden.tensors[other], found[key], tolerances).ok

    def counts(finding: Finding) -> bool:
        if part_of(finding.key) != Part.YIELD or finding.remark not in (NEW, GONE):
            return True
        return finding.remark == NEW and golden.rules.as_written and step_key(finding.key).name not in paired

    paired = {own for own, keys in new.items() if any(all(equals(key, name) for key in keys) for name in names)}
    return list(filter(counts, findings))


def unpaired_yields(original: str, findings: list[Finding]) -> list[str]:
    """Advice for a loop that fails since it yields a value that has no counterpart."""
    if not any(part_of(finding.key) == Part.YIELD and finding.remark == NEW for finding in findings):
        return []
    return [f"a yielded value equals nothing that {original} yields in that step. Yield it in both loops or in neither"]
