"""Record models on an old release of a library, and see whether `result.numbers` is right on the installed one.

    pip install --no-deps --target OLD transformers==4.57.6 requests
    pip install --no-deps --target OLD 'huggingface_hub<1' 'tokenizers<0.23' diffusers==0.36.0
    python -m benchmarks.accuracy.upgrades OLD [--library diffusers] [--keep FOLDER] [--bf16] [NAME ...]

The right answer comes from the library: the old release saves the seeded model, and the new one loads that checkpoint.
The two are run in fp64. Exits 1 if an answer is wrong, or if fewer than 90% are decided.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

import goldens
from benchmarks.accuracy.diffusion_models import DIFFUSERS
from goldens.judge.outcome import Numbers
from goldens.run.dispatch.precision import true_fp64
from goldens.run.subject.builder import Subject, with_subject
from goldens.run.trees import map_tensors
from goldens.spec.lanes import FP32, Lane
from goldens.store.files import load

_SAME = 2e-13


def cases_of(library: str, names: Sequence[str], bf16: bool) -> Iterator[goldens.Case]:
    dtypes = [torch.float64, torch.float32, *([torch.bfloat16] if bf16 else [])]
    if library == "diffusers":
        for name in names or DIFFUSERS:
            config, inputs = DIFFUSERS[name]
            yield goldens.Case(
                name, partial(getattr(importlib.import_module(library), name), **config), inputs, dtypes=dtypes
            )
    else:
        from benchmarks.accuracy.upgrade_models import UPGRADED

        for name in names or UPGRADED:
            yield goldens.Case(name, UPGRADED[name].builder(), UPGRADED[name].inputs, dtypes=dtypes)


def plain_results(case: goldens.Case, folder: Path) -> dict[str, Tensor]:
    """The floating outputs of the saved weights on the saved inputs, and the gradients of the first."""
    built: Any = case.model()
    # A default of the configuration may have changed too, and the saved one would hide that.
    options = {"config": built.config} if hasattr(built.config, "model_type") else {}
    with true_fp64():
        model, inputs = type(built).from_pretrained(folder, **options).double().eval(), torch.load(folder / "inputs.pt")
        output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        found = {name: t for name, t in output.items() if isinstance(t, Tensor) and t.is_floating_point()}
        next(iter(found.values())).sin().sum().backward()
    gradients = {f"grad {name}": weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    # Some gradients are mathematically zero, and all rounding.
    least = 1e-6 * max(gradient.norm() for gradient in gradients.values())
    return {name: t.detach() for name, t in found.items()} | {n: t for n, t in gradients.items() if t.norm() > least}


def record(case: goldens.Case, folder: Path) -> None:
    def save(subject: Subject) -> None:
        cast(Any, subject.module).save_pretrained(folder)
        torch.save(
            map_tensors(lambda _, t: t.detach().double() if t.is_floating_point() else t, subject.inputs),
            folder / "inputs.pt",
        )

    goldens.record(case, folder / "golden.h5")
    with_subject(case.under(load(folder / "golden.h5").rules), Lane("cpu", FP32), save)
    torch.save(plain_results(case, folder), folder / "results.pt")


def real_change(case: goldens.Case, folder: Path) -> str | None:
    """The first result that the new release computes otherwise from the old checkpoint."""
    old, new = torch.load(folder / "results.pt"), plain_results(case, folder)
    for key in (key for key in old if key in new and old[key].shape == new[key].shape):
        if not (error := float((old[key] - new[key]).norm() / old[key].norm())) <= _SAME:
            return f"{key} is off by {error:.0e}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a folder that holds the old release")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--library", choices=["transformers", "diffusers"], default="transformers")
    parser.add_argument("--keep", type=Path, help="a folder for the goldens, which are recorded only if it lacks them")
    parser.add_argument("--bf16", action="store_true", help="check bf16 too")
    parser.add_argument("--record-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    os.environ["USE_HUB_KERNELS"] = "0"
    # Models would fetch GPU kernels through the first, and old releases cannot import today's second.
    sys.modules.update(dict.fromkeys(["kernels", "torchao"], cast(Any, None)))
    with tempfile.TemporaryDirectory() as temporary:
        root, library = options.keep or Path(temporary), options.library
        if not options.record_only:
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--keep", str(root), "--record-only"]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": options.old}, check=True)
        tally: Counter[str] = Counter()
        for case in cases_of(library, options.names, options.bf16):
            folder = root / case.name
            if not options.record_only:
                tally[_judged(case, folder)] += 1
            elif not (folder / "results.pt").exists():
                try:
                    record(case, folder)
                except goldens.GoldenError as error:
                    print(f"{case.name}: not recorded: {error}", flush=True)
    if options.record_only:
        return 0
    print(", ".join(f"{count} {word}" for word, count in tally.most_common()))
    return int(bool(tally["WRONG"]) or tally["undecided"] > 0.1 * tally.total())


def _judged(case: goldens.Case, folder: Path) -> str:
    """Print one model's line, and give the word that it is counted under."""
    try:
        results = [goldens.check(case, folder / "golden.h5", dtype=dtype) for dtype in case.dtypes or ()]
    except goldens.GoldenError as error:
        print(f"{case.name:34} undecided: {error}", flush=True)
        return "undecided"
    result = min(results, key=lambda each: list(Numbers).index(each.numbers))
    change = real_change(case, folder)
    is_right = (result.numbers == Numbers.CHANGED) == bool(change)
    word = "undecided" if result.numbers == Numbers.NOT_COMPARED else f"{result.verdict}" if is_right else "WRONG"
    place = f"in {result.culprit}, {Path(result.location or '').name}" if result.culprit is not None else ""
    print(f"{case.name:34} {word:10} {result.numbers:13} {change or ''} {place}".rstrip(), flush=True)
    if word in ("undecided", "WRONG"):
        print(textwrap.indent(str(result), "    "), flush=True)
    return word


if __name__ == "__main__":
    sys.exit(main())
