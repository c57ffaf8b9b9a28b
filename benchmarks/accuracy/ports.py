"""Measures how often `goldens.compare` raises a false alarm on a port, and places a bug at the right tensor.

    python -m benchmarks.accuracy.ports [--runtime jax|onnx] [--model NAME] [--dtype DTYPE] [--seed N] [--verbose]

It needs transformers, JAX and ONNX Runtime, whose CPU kernels have no bf16. Each bug is planted once in each dtype. The
exit status is 1 if there is a false alarm, or if fewer than 95% of the bugs are placed.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

import goldens
from benchmarks.accuracy import ports_jax, ports_onnx
from benchmarks.accuracy.ports_models import cases

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Trial(NamedTuple):
    label: str
    tensors: Mapping[str, Any]
    wrong: str | None
    """The first wrong tensor. None means that the port is right."""


def in_jax(case: goldens.Case, dtype: torch.dtype) -> Iterator[Trial]:
    given, name = goldens.dump(case), str(dtype).removeprefix("torch.")
    right = ports_jax.run(case.name, given, name)
    yield Trial("right", right, None)
    yield Trial("right, fused by XLA", ports_jax.run(case.name, given, name, jit=True), None)
    yield Trial("right, the output alone", dict([list(right.items())[-1]]), None)
    yield Trial("right, every third tensor", dict(list(right.items())[::-3]), None)
    for bug, wrong in ports_jax.BUGS[case.name].items():
        yield Trial(bug, dict(sorted(ports_jax.run(case.name, given, name, bug).items())), wrong)


def in_onnx(case: goldens.Case, dtype: torch.dtype) -> Iterator[Trial]:
    if dtype is not torch.bfloat16:
        given = goldens.dump(case)
        model = ports_onnx.exported(case, given, dtype)
        for label, bug in {"right": None, **ports_onnx.BUGS[case.name]}.items():
            yield Trial(label, *ports_onnx.run(model, given, dtype, bug))


RUNTIMES = {"jax": in_jax, "onnx": in_onnx}


def outcome(case: goldens.Case, dtype: torch.dtype, trial: Trial, verbose: bool) -> tuple[str, str]:
    """What became of a trial, in a word and in detail."""
    try:
        result = goldens.compare(case, trial.tensors, dtype)
    except goldens.GoldenError as error:
        return "misplaced" if trial.wrong else "false alarm", str(error)
    if trial.wrong is None:
        word = "passed" if result.ok and result.output_judged else "false alarm"
    else:
        word = "placed" if result.first_wrong == trial.wrong else "missed" if result.ok else "misplaced"
    if verbose and word not in ("passed", "placed"):
        return word, f"expected {trial.wrong}\n{result}"
    paired = f"{len(result.rows)} of {len(trial.tensors)} paired"
    if result.ok:
        return word, f"{paired}; at most {max(row.excess for row in result.rows):.2f} of a tolerance"
    return (
        word,
        f"{paired}; {len(result.wrong)} wrong, first {result.first_wrong}; {result.wrong[0].mistake or result.verdict}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runtime", action="append", choices=RUNTIMES)
    parser.add_argument("--model", action="append", choices=cases(0))
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the report of each trial that goes wrong")
    options = parser.parse_args()
    total: Counter[str] = Counter()
    for precision in options.dtype or DTYPES:
        counts: Counter[str] = Counter()
        for runtime in options.runtime or RUNTIMES:
            for model in options.model or cases(0):
                case = cases(options.seed)[model]
                for trial in RUNTIMES[runtime](case, DTYPES[precision]):
                    word, detail = outcome(case, DTYPES[precision], trial, options.verbose)
                    counts[word] += 1
                    print(f"{precision} {runtime:4} {model} {trial.label:42} {word:11} {detail}", flush=True)
        print(f"{precision}: {dict(counts)}\n")
        total += counts
    bugs = total["placed"] + total["misplaced"] + total["missed"]
    print(f"false alarms: {total['false alarm']} of {total['false alarm'] + total['passed']}")
    print(f"bugs placed at the right tensor: {total['placed']} of {bugs}; missed: {total['missed']}")
    return int(bool(total["false alarm"]) or total["placed"] < 0.95 * bugs)


if __name__ == "__main__":
    sys.exit(main())
