"""Plant bugs in four hand-written kernels, and count what each way of testing catches in fp16 and bf16.

  rule      FlashAttention's: the largest error is at most twice that of the plain model in the same dtype
  recorded  a case with a reference, recorded with the correct kernel and checked with the changed one
  born      the same, recorded with the change already there: the check fails, or recording names a noisy segment
  assert    goldens.assert_matches
  stress    the same with stress=True

A bug counts as caught in a dtype if any of its kernel's shapes shows it. Every check of a harmless variant counts by
itself. Exits 1 if a column catches fewer bugs than the rule or raises a false alarm, if stress=True misses a bug that
needs extreme inputs, or if assert_matches costs more than 5 times what the rule does.
"""

import argparse
import copy
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import goldens
from benchmarks.accuracy import handwritten_kernels as kernels
from goldens.spec.lanes import Lane
from goldens.store.files import load
from goldens.timing.hardware import hardware_kind
from goldens.timing.ratio import elapsed

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
COLUMNS = ("rule", "recorded", "born", "assert", "stress")
MOST_COST = 5


@dataclass(frozen=True)
class Kernel:
    plain: Callable[..., nn.Module]
    fused: Callable[..., nn.Module]
    inputs: Callable[..., tuple[Tensor, ...]]
    shapes: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]
    """The arguments of the modules, and those of `inputs`."""
    bugs: Sequence[str]
    harmless: Sequence[str]
    extreme_bugs: Sequence[str] = ()
    """Bugs that only very small or very large inputs show."""


def activations(*shape: int) -> tuple[Tensor, ...]:
    return (torch.randn(shape),)


def tokens(count: int, width: int, vocabulary: int) -> tuple[Tensor, ...]:
    target = torch.randint(vocabulary, (count,))
    target[3::11] = kernels.IGNORED
    return torch.randn(count, width), target


KERNELS = {
    "norm": Kernel(
        kernels.PlainNorm,
        kernels.FusedNorm,
        activations,
        [((129,), (3, 13, 129)), ((72,), (2051, 72)), ((4099,), (11, 4099))],
        bugs=[
            "sum of squares in half",
            "weight gradient summed in half",
            "output 0.5% too large",
            "last row reuses a statistic",
            "tail tile left out of the sum",
            "weight gradient misses the tail rows",
            "divides by n - 1",
            "gradient ignores the statistic",
        ],
        harmless=["other tiles", "reversed sums", "divides by the root", "rounds before the weight"],
        extreme_bugs=["no epsilon", "squares before it upcasts"],
    ),
    "loss": Kernel(
        kernels.PlainLoss,
        kernels.ChunkedLoss,
        tokens,
        [((40, 1031), (67, 40, 1031)), ((32, 131), (2051, 32, 131))],
        bugs=[
            "weight gradient summed in half over 256 chunks",
            "weight gradient summed in half over 512 chunks",
            "loss summed in half",
            "logits not upcast",
            "input gradient 0.5% too large",
            "last chunk left out",
            "mean counts ignored tokens",
            "ignored tokens get a gradient",
        ],
        harmless=["256 chunks", "reversed sums", "logits stay in fp32"],
        extreme_bugs=["softmax without its maximum"],
    ),
    "attention": Kernel(
        kernels.PlainAttention,
        kernels.TiledAttention,
        lambda *shape: tuple(torch.randn(shape) for _ in "qkv"),
        [((), (2, 3, 37, 24)), ((), (1, 1, 515, 16))],
        bugs=[
            "accumulator in half",
            "denominator in half",
            "query gradient summed in half",
            "logsumexp saved in half",
            "scale 0.5% too large",
            "tail tile left out",
            "last row's gradient lacks a term",
            "mask off by one",
            "accumulator not rescaled",
        ],
        harmless=["other tiles", "reversed sums", "scales the queries first", "weights stay in fp32"],
    ),
    "int8": Kernel(
        kernels.PlainInt8,
        kernels.TiledInt8,
        activations,
        [((2053, 45), (19, 2053)), ((50, 33), (1027, 50))],
        bugs=[
            "accumulator in half",
            "bias gradient summed in half",
            "scale 0.5% too large",
            "tail tile left out",
            "last column reuses a scale",
            "-128 read as -127",
        ],
        harmless=["other tiles", "reversed sums", "dequantises first", "adds the bias after rounding"],
    ),
}


def results_of(module: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    output = module(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    leaves = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def cast(inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs)


def rule_passes(fused: nn.Module, plain: nn.Module, inputs: Sequence[Tensor]) -> bool:
    truths = results_of(copy.deepcopy(plain).float(), cast(inputs, torch.float32))
    triples = zip(truths, results_of(fused, inputs), results_of(plain, inputs), strict=True)
    return all((found - truth).abs().max() <= 2 * (usual - truth).abs().max() for truth, found, usual in triples)


def assertion_passes(fused: nn.Module, plain: nn.Module, inputs: Sequence[Tensor], stress: bool = False) -> bool:
    try:
        goldens.assert_matches(fused, plain, inputs, stress=stress)
    except AssertionError:
        return False
    return True


class Problem:
    """One kernel at one shape, with the weights and inputs that every column gets."""

    def __init__(self, kernel: Kernel, shape: int, seed: int, folder: Path) -> None:
        self.kernel, self.seed, self.folder = kernel, seed, Path(tempfile.mkdtemp(dir=folder))
        self.arguments, input_shape = kernel.shapes[shape]
        torch.manual_seed(seed)
        self.plain, self.inputs = kernel.plain(*self.arguments), kernel.inputs(*input_shape)

    def fused(self, change: str) -> nn.Module:
        module = self.kernel.fused(*self.arguments, change)
        module.load_state_dict(self.plain.state_dict())
        return module

    def in_dtype(self, change: str, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, tuple[Tensor, ...]]:
        return self.fused(change).to(dtype), copy.deepcopy(self.plain).to(dtype), cast(self.inputs, dtype)

    def case(self, change: str) -> goldens.Case:
        return goldens.Case(
            "Kernel",
            partial(self.fused, change),
            lambda: self.inputs,
            weights="keep",
            reference=lambda: self.plain,
            dtypes=list(DTYPES.values()),
            devices=["cpu"],
            seed=self.seed,
        )

    def golden(self, change: str) -> Path:
        path = self.folder / f"{change or 'correct'}.h5"
        if not path.exists():
            goldens.record(self.case(change), path)
        return path

    def passes(self, column: str, change: str, dtype: torch.dtype) -> bool:
        if column == "rule":
            return rule_passes(*self.in_dtype(change, dtype))
        if column in ("assert", "stress"):
            return assertion_passes(*self.in_dtype(change, dtype), stress=column == "stress")
        path = self.golden(change if column == "born" else "")
        segments = load(path).segments_for(Lane.of("cpu", dtype))
        named = column == "born" and bool(segments and segments.noisy)
        return not named and goldens.check(self.case(change), path, dtype=dtype).ok

    def idle_bugs(self) -> list[str]:
        """The bugs that change no result, as a misspelt one would. They would count as misses in every column."""

        def results(change: str) -> list[Tensor]:
            fused, _, inputs = self.in_dtype(change, torch.float16)
            return results_of(fused, inputs)

        correct = results("")
        return [bug for bug in self.kernel.bugs if all(map(torch.equal, correct, results(bug)))]

    def cost(self, dtype: torch.dtype) -> float:
        """The time of a passing assert_matches over the rule's, as the median of interleaved pairs."""
        arguments, cpu = self.in_dtype("", dtype), torch.device("cpu")
        ours, rule = partial(assertion_passes, *arguments), partial(rule_passes, *arguments)
        return statistics.median(elapsed(ours, cpu) / elapsed(rule, cpu) for _ in range(9))


def print_row(label: str, cells: Sequence[object]) -> None:
    print(f"{label:58}" + "".join(f"{cell!s:>11}" for cell in cells), flush=True)


def score(name: str, columns: Sequence[str], seeds: int, folder: Path) -> Counter[tuple[str, str]]:
    """Print one kernel's rows, and give its counts by what is counted and by column."""
    kernel, counts = KERNELS[name], Counter[tuple[str, str]]()
    problems = [Problem(kernel, shape, seed, folder) for seed in range(seeds) for shape in range(len(kernel.shapes))]
    first_seed = problems[: len(kernel.shapes)]
    if idle := problems[0].idle_bugs():
        sys.exit(f"These bugs of {name} change no result: {', '.join(idle)}. Plant them in handwritten_kernels.py.")
    # An extreme bug counts once, since an early overflow in fp16 is no bug in bf16.
    for what, bugs, most in (("bugs", kernel.bugs, len(DTYPES)), ("extreme bugs", kernel.extreme_bugs, 1)):
        for bug in bugs:
            cells = []
            for column in columns:
                caught = [n for n, dtype in DTYPES.items() if not all(p.passes(column, bug, dtype) for p in first_seed)]
                counts[what, column] += min(len(caught), most)
                cells.append(" ".join(caught) or "-")
            counts[what, "all"] += most
            print_row(f"{name}: {bug}", cells)
    for change in ("", *kernel.harmless):
        alarms = [sum(not p.passes(c, change, dtype) for p in problems for dtype in DTYPES.values()) for c in columns]
        counts.update({("false alarms", column): count for column, count in zip(columns, alarms, strict=True)})
        counts["false alarms", "all"] += len(problems) * len(DTYPES)
        print_row(f"{name}, harmless: {change or 'unchanged'}", [f"{count} alarms" for count in alarms])
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS[1:], default=COLUMNS[1:])
    parser.add_argument("--seeds", type=int, choices=range(1, 101), metavar="N", default=3, help="of harmless variants")
    args = parser.parse_args()
    columns, counts, costs = ["rule", *args.columns], Counter[tuple[str, str]](), []
    print(f"{hardware_kind('cpu')}; torch {torch.__version__}")
    print_row("", columns)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.kernels:
            counts.update(score(name, columns, args.seeds, Path(folder)))
            for shape in range(len(KERNELS[name].shapes) if "assert" in columns else 0):
                costs += [Problem(KERNELS[name], shape, 0, Path(folder)).cost(dtype) for dtype in DTYPES.values()]
    for what in ("bugs", "extreme bugs", "false alarms"):
        print_row(f"{what}, of {counts[what, 'all']}", [counts[what, column] for column in columns])
    if costs:
        print(f"assert_matches costs {statistics.median(costs):.1f} times the rule, and at most {max(costs):.1f} times")
    missed = any(counts["bugs", c] < counts["bugs", "rule"] or counts["false alarms", c] for c in args.columns)
    missed |= "stress" in columns and counts["extreme bugs", "stress"] < counts["extreme bugs", "all"]
    return int(missed or max(costs, default=0) > MOST_COST)


if __name__ == "__main__":
    sys.exit(main())
