"""Hold torch's own operators to other forms of themselves with assert_matches, and count the false alarms.

The samples are those of torch's op_db, in fp32, fp16 and bf16. It needs `pip install expecttest hypothesis`.

  plain          a formula from operator_formulas.py, run in the dtype under test. Gradients are checked too.
  upcast         the same formula, run in fp32 and rounded once. It is the strictest reference.
  decomposition  torch's Python reference of the operator. Most have no backward pass, so only outputs are checked.

Some of torch's fp16 kernels really overflow. An alarm is counted apart as true if the operator gives a NaN or an
infinity in the dtype under test and none in fp64. Exits 1 if there is any other alarm, or if a dtype has fewer than
300 samples that were compared.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import goldens
from benchmarks.accuracy.operator_formulas import FORMULAS
from goldens.base.torch_private import tree_leaves, tree_map_only

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FORMS = ("plain", "upcast", "decomposition")
RESULTS = ("passed", "alarms", "overflows", "skipped")
FEWEST_SAMPLES = 300
UNINITIALISED = "empty"


def upcast(formula: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    def wide(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    result = formula(wide(x), *tree_map_only(Tensor, wide, args), **tree_map_only(Tensor, wide, kwargs))
    return result.to(x.dtype)


def references(form: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Each operator's entry in op_db, with its reference."""
    from torch.testing._internal.common_methods_invocations import op_db, python_ref_db  # It needs expecttest.

    if form == "decomposition":
        for entry in python_ref_db:
            # Operators that draw are wrapped to set a seed, and their decompositions draw in other ways.
            draws = getattr(entry.torch_opinfo.op, "__name__", "") == "<lambda>"
            if UNINITIALISED not in entry.name and not draws:
                yield entry.torch_opinfo, entry.op
        return
    for entry in op_db:
        if (formula := FORMULAS.get(entry.name.removeprefix("nn.functional."))) and not entry.variant_test_name:
            yield entry, formula if form == "plain" else partial(upcast, formula)


def called(function: Callable[..., Any], *, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def is_finite(operator: Any, sample: Any, dtype: torch.dtype | None) -> bool:
    """Whether the operator's outputs and gradients are all finite, in the sample's dtype or in another."""
    leaves: list[Tensor] = []

    def leaf(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor
        leaves.append(tensor.detach().to(dtype).requires_grad_())
        return leaves[-1]

    args, kwargs = tree_map_only(Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    outputs = [output for output in tree_leaves(operator.op(*args, **kwargs)) if isinstance(output, Tensor)]
    if roots := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    return all(tensor.isfinite().all() for tensor in (*outputs, *(x.grad for x in leaves if x.grad is not None)))


def outcome(operator: Any, reference: Callable[..., Any], sample: Any) -> str:
    """One of "passed", "overflows" and "skipped", or else the report of a false alarm."""
    inputs = {"args": (sample.input, *sample.args), "kwargs": sample.kwargs}
    try:
        goldens.assert_matches(partial(called, operator.op), partial(called, reference), inputs)
    except goldens.GoldenError:
        return "skipped"
    except AssertionError as error:
        overflows = not is_finite(operator, sample, None) and is_finite(operator, sample, torch.float64)
        return "overflows" if overflows else str(error)
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--samples", type=int, default=8, help="the most for one operator (default: 8)")
    parser.add_argument("--only", nargs="+", default=[], help="operators' names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[tuple[str, str, str]] = Counter()
    for form in args.forms:
        gradients = form != "decomposition"
        for operator, reference in references(form):
            for label, dtype in DTYPES.items():
                if not operator.supports_dtype(dtype, "cpu") or operator.name not in (args.only or [operator.name]):
                    continue
                samples = operator.sample_inputs("cpu", dtype, requires_grad=gradients)
                for index, sample in enumerate(islice(samples, args.samples)):
                    with torch.set_grad_enabled(gradients):
                        result = outcome(operator, reference, sample)
                    if result not in RESULTS:
                        print(f"ALARM {form} {operator.name} sample {index}: {result}", flush=True)
                        result = "alarms"
                    counts[form, label, result] += 1
    print(f"torch {torch.__version__}\n{'':20}" + "".join(f"{result:>11}" for result in RESULTS))
    for form in args.forms:
        for label in DTYPES:
            cells = (f"{counts[form, label, result]:11}" for result in RESULTS)
            print(f"{form:15}{label:5}{''.join(cells)}")
    fewest = min(sum(counts[form, label, "passed"] for form in args.forms) for label in DTYPES)
    return int(fewest < FEWEST_SAMPLES or any(result == "alarms" for _, _, result in counts))


if __name__ == "__main__":
    sys.exit(main())
