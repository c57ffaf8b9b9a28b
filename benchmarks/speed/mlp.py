"""Time the fused MLP against nn.Sequential, forward and backward at the standard size.

Exits 1 if the whole interval of a speed-up lies below its target. ONEDNN_MAX_CPU_ISA=AVX2 in the environment imitates
a CPU with no half-precision matmul, on which one step of nn.Sequential takes seconds.
"""

import argparse
import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from goldens.models import MLP
from goldens.models.mlp import matmul_dtype
from goldens.timing.gate import gate
from goldens.timing.hardware import hardware_kind
from goldens.timing.ratio import Sample, ratio_of_timers, take_sample

SIZES = [480, 1024, 1024, 512, 256, 1]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def sequential_copy(mlp: MLP) -> nn.Sequential:
    layers: list[nn.Module] = []
    for weight, bias in zip(mlp.weights, mlp.biases, strict=True):
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers)


def step_timer(model: nn.Module, x: Tensor, upstream: Tensor) -> Callable[[], Sample]:
    leaves = [x, *model.parameters()]
    return lambda: take_sample(lambda: torch.autograd.grad(model(x), leaves, upstream), x.device)


def target_speed_up(x: Tensor) -> float:
    if x.dtype == torch.float32:
        return 0.97
    return 1.0 if matmul_dtype(x) == x.dtype else 10.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--seconds", type=float, default=60, help="how long to try to decide a target (default: 60)")
    args = parser.parse_args()
    print(f"{hardware_kind(args.device)}; torch {torch.__version__}; {SIZES} at batch {args.batch}")
    print("dtype  speed-up  99% interval      pairs  target")
    verdicts = []
    for name in args.dtypes:
        torch.manual_seed(0)
        fused = MLP(SIZES)
        nn.init.constant_(fused.biases[-1], 2.0)  # Keeps the last ReLU open, so that real gradients flow.
        plain = sequential_copy(fused)
        place = {"device": args.device, "dtype": DTYPES[name]}
        x = torch.randn(args.batch, SIZES[0], **place, requires_grad=True)
        upstream = torch.randn(args.batch, SIZES[-1], **place)
        candidate, baseline = (step_timer(model.to(**place), x, upstream) for model in (fused, plain))
        target = target_speed_up(x)
        measured = ratio_of_timers(candidate, baseline, limit=1 / target, budget_seconds=args.seconds)
        verdicts.append(gate(measured, limit=1 / target))
        interval = f"{1 / measured.high:.3f} to {1 / measured.low if measured.low else math.inf:.3f}"
        print(f"{name}  {1 / measured.ratio:8.3f}x  {interval:18}{measured.pairs:5}  {target:5.2f}x  {verdicts[-1]}")
    return int("slower" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
