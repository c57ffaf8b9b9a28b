"""Measures how well training and decoding cases find bugs, how often they raise false alarms, and what they cost.

    python -m benchmarks.accuracy.training [bugs] [equal] [accumulation] [parallel] [cost] [size] [decoding] [--seeds N]

The loop, its bugs and its equal forms are those of suite/unit/support/loops.py. The exit status is 1 if a bug is
missed, fewer than 90% are placed, an equal form fails, a check costs over 1.5 times the loop, or the file is over 1 MB.
The part on decoding needs transformers.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import goldens
from goldens.checking.result import Result
from goldens.distributed import DDP, FSDP2
from goldens.harness.cases.classes import declared_by
from goldens.models import GPT, GPTConfig
from goldens.spec.lanes import DTYPES
from goldens.store.files import load
from suite import test_training
from suite.unit.decoding.test_decoding import WAYS, llama
from suite.unit.support import loops

MOST_SEEDS = 20
ACCUMULATION_SEEDS = 50
"""For each of --seeds. A rounding that Adam magnifies is rare, so it takes many."""
BATCHES = ((8, 128), (2, 128))
"""The rows and the length of the batches that the cost is measured with."""
STEPS, REPEATS = 10, 3
DECODING_SEEDS, NEW_TOKENS = 6, 20

# The ranks import their case by name.
for _seed in range(MOST_SEEDS):
    globals()[f"Seed{_seed}"] = loops.PLAIN.test_class(
        f"Seed{_seed}", __name__, seed=_seed, devices=["cpu"], parallel=[DDP(), FSDP2(["mixer"])]
    )


def bugs(folder: Path, seeds: int) -> bool:
    paths = {right: folder / f"{index}.h5" for index, right in enumerate({bug.right for bug in loops.BUGS.values()})}
    for right, path in paths.items():
        goldens.record(right.case(), path)
    caught = placed = 0
    for name, bug in loops.BUGS.items():
        result = goldens.check(loops.with_bug(name).case(), paths[bug.right], dtype=bug.dtype)
        is_placed = (result.step, result.stage, result.culprit) == (bug.step, bug.stage, bug.culprit)
        caught, placed = caught + (not result.ok), placed + is_placed
        place = "MISSED" if result.ok else f"step {result.step}, {result.stage}{'' if is_placed else ' (MISPLACED)'}"
        print(f"  {name:46} {place}")
    print(f"{caught} of {len(loops.BUGS)} bugs caught, {placed} with the right step, stage and module")
    return caught == len(loops.BUGS) and placed >= 0.9 * caught


def equal(folder: Path, seeds: int) -> bool:
    results: dict[str, list[Result]] = defaultdict(list)
    for seed in range(seeds):
        original, path = loops.PLAIN.case(seed=seed), folder / f"{seed}.h5"
        goldens.record(original, path)
        for name, form in loops.EQUAL_FORMS.items():
            case = form.case(name, seed=seed, same_as=original)
            results[name] += [goldens.check(case, path, dtype=dtype) for dtype in DTYPES.values()]
    return _no_alarms(results)


def accumulation(folder: Path, seeds: int) -> bool:
    """Four micro-batches against one batch, in half precision. The model is so small that one element can matter."""

    def loop(model: nn.Module, parts: int) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for batch in torch.randn(6, 16, 8):
            for x in batch.chunk(parts):
                ((model(x) - x.sum(-1, keepdim=True)).square().mean() / parts).backward()
            optimizer.step()
            optimizer.zero_grad()

    def model() -> nn.Module:
        return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))

    results: dict[str, list[Result]] = defaultdict(list)
    halves, path = [torch.float16, torch.bfloat16], folder / "whole.h5"
    for seed in range(ACCUMULATION_SEEDS * seeds):
        whole = goldens.Case(f"Seed{seed}", model, loop=partial(loop, parts=1), dtypes=halves, seed=seed)
        parts = replace(whole, loop=partial(loop, parts=4), same_as=whole)
        goldens.record(whole, path)
        for dtype in halves:
            results[str(dtype)].append(goldens.check(parts, path, dtype=dtype))
        path.unlink()
    return _no_alarms(results)


def parallel(folder: Path, seeds: int) -> bool:
    results: dict[str, list[Result]] = defaultdict(list)
    for seed in range(seeds):
        (declared,), path = declared_by(globals()[f"Seed{seed}"]), folder / f"{seed}.h5"
        goldens.record(declared.case, path)
        for check in declared.checks:
            if check.via:
                result = check.run(load(path))
                assert isinstance(result, Result)
                results[check.via].append(result)
    return _no_alarms(results)


def decoding(folder: Path, seeds: int) -> bool:
    """Each way of decoding with transformers' `generate`, as it is and with a norm's epsilon of 1e-3 for 1e-6."""
    results: dict[str, list[Result]] = defaultdict(list)
    missed = 0
    for seed in range(min(seeds, DECODING_SEEDS)):
        for way, options in WAYS.items():
            case, path = partial(llama, seed=seed, tokens=NEW_TOKENS, **options), folder / f"{way}{seed}.h5"
            goldens.record(case(), path)
            results[way] += [goldens.check(case(), path, dtype=dtype) for dtype in DTYPES.values()]
            missed += goldens.check(case(eps=1e-3), path).ok
    blind = sum(result.blind for found in results.values() for result in found)
    print(f"fp32 missed the epsilon {missed} times; zeros would pass for {blind} tensors in all")
    return _no_alarms(results) and not missed


def _no_alarms(results: dict[str, list[Result]]) -> bool:
    for name, found in results.items():
        alarms = [result for result in found if not result.ok]
        worst = max(finding.excess for result in found for finding in result.findings)
        print(f"{name:20} {len(alarms)} alarms in {len(found)} checks; the worst error is {worst:.2f} of its tolerance")
        for alarm in alarms[:3]:
            print(alarm)
    return all(result.ok for found in results.values() for result in found)


def cost(folder: Path, seeds: int) -> bool:
    """The CPU time of a whole check over that of building the model and running the loop."""
    sizes = {"vocab_size": 4096, "seq_len": 128, "d_model": 384, "d_ffn": 1024, "d_qkv": 64, "n_heads": 6}
    model = partial(GPT, GPTConfig(**sizes, n_layers=4, attn_dropout=0.0, dropout=0.0, tie_weights=False))

    def loop(model: nn.Module, shape: tuple[int, int]) -> Iterator[Tensor]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for tokens, targets in torch.randint(sizes["vocab_size"], (STEPS, 2, *shape)):
            loss = model(tokens, targets=targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss

    print(f"{sum(p.numel() for p in model().parameters()):,} parameters, {STEPS} steps of AdamW in fp32")
    medians = []
    for shape in BATCHES:
        case = goldens.Case("Cost", model, loop=partial(loop, shape=shape), dtypes=[torch.float32])
        path = folder / f"{shape[0]}.h5"
        recording = _seconds(partial(goldens.record, case, path))
        pairs = [(_seconds(partial(_passes, case, path)), _seconds(partial(_bare, case))) for _ in range(REPEATS)]
        medians.append(statistics.median(check / bare for check, bare in pairs))
        bare = statistics.median(bare for _, bare in pairs)
        print(
            f"{shape[0] * shape[1]} tokens a step: checking costs {medians[-1]:.2f} times the loop's {bare:.1f} s, "
            f"and recording {recording / bare:.0f} times"
        )
    return max(medians) <= 1.5


def _passes(case: goldens.Case, path: Path) -> None:
    if not (result := goldens.check(case, path)):
        sys.exit(str(result))


def _bare(case: goldens.Case) -> None:
    assert case.loop
    list(case.loop(case.model()))


def _seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def size(folder: Path, seeds: int) -> bool:
    (declared,), path = declared_by(test_training.GPTTrainingLoop), folder / "gpt.h5"
    print(goldens.record(declared.case, path, list(DTYPES.values())))
    print(f"{test_training.STEPS} steps of the built-in GPT take {path.stat().st_size:,} bytes, with all four lanes")
    return path.stat().st_size < 1_000_000


def main() -> int:
    parts = {part.__name__: part for part in (bugs, equal, accumulation, parallel, cost, size, decoding)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seeds", type=int, default=MOST_SEEDS, choices=range(1, MOST_SEEDS + 1), metavar="N")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(parts)}")
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # One of the bugs.
    met = []
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[name](Path(folder), arguments.seeds))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
