"""Run the invariants on the survey's architectures, as they are and with a leak of 1e-4 in one module.

    python -m benchmarks.accuracy.invariants [--seed N] [NAME ...]

Each alarm on an unchanged model is tried again in plain torch. Exits 1 if one is not real, or if fewer than 95% of the
leaks are caught in their module.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

import goldens
from benchmarks.accuracy.survey_faults import Fault, first_tensor, live_modules, with_fault, with_first
from benchmarks.accuracy.survey_models import ARCHITECTURES, Architecture
from goldens.invariants import BatchIndependent, Causal, GradCheck, IgnoresPadding, Invariant

LEAK = 1e-4
_PADDED = 3


def case_of(architecture: Architecture) -> goldens.Case:
    def inputs() -> dict[str, Tensor]:
        given = architecture.inputs()
        if "input_ids" in given:  # The second row is padded on the right.
            given["attention_mask"] = torch.ones_like(given["input_ids"])
            given["attention_mask"][1, -_PADDED:] = 0
        return given

    return goldens.Case(architecture.class_name, architecture.builder(), inputs, dtypes=[torch.float32])


def invariants_of(case: goldens.Case) -> Iterator[Invariant]:
    inputs = case.inputs()
    if case.name.endswith(("CausalLM", "LMHeadModel")) or "decoder_input_ids" in inputs:
        yield Causal()
    if "attention_mask" in inputs:
        yield IgnoresPadding()
    yield from (BatchIndependent(), GradCheck())


def leaky(case: goldens.Case, invariant: Invariant, draw: random.Random) -> tuple[goldens.Case, str]:
    """The case with a leak of the invariant's kind in some module, and that module."""
    inputs, model = case.inputs(), cast(Any, case.model()).eval()
    shapes: dict[str, torch.Size] = {}
    for name, module in model.named_modules():
        module.register_forward_hook(partial(_note_shape, shapes, name))
    model(**inputs)
    ids = inputs.get("decoder_input_ids" if isinstance(invariant, Causal) else "", next(iter(inputs.values())))
    lead = {GradCheck: 0, BatchIndependent: 1}.get(type(invariant), 2)
    sites = [name for name in live_modules(case) if name in shapes and shapes[name][:lead] == ids.shape[:lead]]
    # What does not depend on the inputs has nothing to leak.
    site = draw.choice([name for name in sites if not any(word in name for word in ("position", "token_type", "rel_"))])
    if isinstance(invariant, GradCheck):
        return replace(case, model=with_fault(case.model, site, Fault("skew", LEAK, in_backward=True))), site

    def leak(module: nn.Module, args: Any, output: Any) -> Any:
        x = cast(Tensor, first_tensor(output))
        return with_first(output, x + LEAK * x.mean(lead - 1, keepdim=True))

    def build() -> nn.Module:
        model: Any = case.model()
        model.get_submodule(site).register_forward_hook(leak)
        return model

    return replace(case, model=build), site


def _note_shape(shapes: dict[str, torch.Size], name: str, module: nn.Module, args: Any, output: Any) -> None:
    if (tensor := first_tensor(output)) is not None:
        shapes[name] = tensor.shape


def plain_error(case: goldens.Case, invariant: Invariant) -> float:
    """How far the property is from holding, relative to the output, by torch alone on the model's own weights."""
    torch.manual_seed(0)
    model = cast(Any, case.model()).eval().double()
    inputs = {name: t.double() if t.is_floating_point() else t for name, t in case.inputs().items()}

    def run(**changed: Tensor) -> Tensor:
        return model(**inputs | changed)[0]

    if isinstance(invariant, GradCheck):
        weights, upstream = list(model.parameters()), torch.randn_like(run())
        steps = [torch.randn_like(weight) * weight.detach().abs().mean() * 1e-4 for weight in weights]
        gradients = torch.autograd.grad(run(), weights, upstream, materialize_grads=True)
        sides = []
        for factor in (1, -2):
            for weight, step in zip(weights, steps, strict=True):
                weight.data += factor * step
            sides.append((run() * upstream).sum())
        before, after = (sides[0] - sides[1]) / 2, sum((g * s).sum() for g, s in zip(gradients, steps, strict=True))
    elif isinstance(invariant, BatchIndependent):
        before, after = run()[-1], run(**{name: tensor[-1:] for name, tensor in inputs.items()})[0]
    elif isinstance(invariant, Causal):
        name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        other = torch.cat([inputs[name][:, :4], inputs[name][:, 4:].flip(1)], 1)
        before, after = run()[:, :4], run(**{name: other})[:, :4]
    else:
        after = run(
            **{n: t[1:, :-_PADDED] if n in ("input_ids", "attention_mask") else t[1:] for n, t in inputs.items()}
        )[0]
        before = run()[1, : len(after)]
    return float((before - after).norm() / before.norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[tuple[str, str]] = Counter()
    for name in options.names or ARCHITECTURES:
        case = replace(case_of(ARCHITECTURES[name]), seed=options.seed)
        for invariant in invariants_of(case):
            result = invariant.check(case)
            if result.ok:
                planted, site = leaky(case, invariant, random.Random(f"{options.seed} {name} {invariant.name}"))
                result = invariant.check(planted)
                word = "missed" if result.ok else "caught" if result.culprit == site else "misplaced"
                detail = f"in {site}, blamed on {result.culprit}"
            else:
                error = plain_error(case, invariant)
                word = "real alarm" if error > 1e-6 else "FALSE ALARM"
                detail = f"in {result.culprit}, {Path(result.location or '').name}; plain torch is off by {error:.0e}"
            counts[invariant.name, word] += 1
            if word != "caught":
                print(f"{name} {invariant.name}: {word} {detail}", flush=True)
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"{kind}: {', '.join(f'{count} {word}' for (own, word), count in counts.items() if own == kind)}")
    totals = Counter(word for _, word in counts.elements())
    planted_count = totals["caught"] + totals["missed"] + totals["misplaced"]
    return int(bool(totals["FALSE ALARM"]) or totals["caught"] < 0.95 * planted_count)


if __name__ == "__main__":
    sys.exit(main())
