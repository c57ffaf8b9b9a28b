"""Measures the peak memory and the time of recording and checking a large model, beside those of its bare run.

    python -m benchmarks.speed.checkpoints smollm smollm-gradients
    python -m benchmarks.speed.checkpoints 7b 3b-gradients

Each figure comes from a fresh process, and is that whole process's peak. The last two models need 20 GiB.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import goldens
from benchmarks.speed.costs import in_fresh_process, report

BF16 = torch.bfloat16
MOST_RATIO = 2
FAULTY = "model.layers.3.mlp"
STEPS = ("record", "pass", "fail", "eager")


@dataclass(frozen=True)
class Model:
    """Pretrained SmolLM2-135M, or else a seeded Llama of these sizes. Both are built in bf16."""

    gradients: bool
    tokens: int = 16
    sizes: dict[str, int] | None = None
    faulty: bool = False
    attention: str = "sdpa"

    def build(self) -> nn.Module:
        from transformers import AutoModelForCausalLM, LlamaConfig, logging

        logging.disable_progress_bar()
        options: dict[str, Any] = {"dtype": BF16, "attn_implementation": self.attention}
        if self.sizes:
            model = AutoModelForCausalLM.from_config(LlamaConfig(**self.sizes, use_cache=False), **options)
        else:
            model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", **options)
        if self.faulty:
            model.get_submodule(FAULTY).register_forward_hook(_two_percent_in_bf16)
        return model

    def inputs(self) -> Tensor:
        return torch.randint(1000, (1, self.tokens))

    def case(self, dtypes: list[torch.dtype] | None = None) -> goldens.Case:
        gradients = "all" if self.gradients else "none"
        return goldens.Case("Model", self.build, self.inputs, gradients=gradients, dtypes=dtypes)


def _two_percent_in_bf16(module: nn.Module, args: object, output: Tensor) -> Tensor:
    return output * 1.02 if output.dtype is BF16 else output


def _llama(width: int, inner: int, layers: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 32_000}


MODELS = {
    "smollm": Model(gradients=False),
    "smollm-gradients": Model(gradients=True),
    "smollm-long": Model(gradients=True, tokens=512),
    "7b": Model(gradients=False, tokens=4, sizes=_llama(4096, 11_008, 32)),
    "3b-gradients": Model(gradients=True, tokens=4, sizes=_llama(3072, 8192, 25)),
}


def bare(model: Model) -> None:
    with torch.set_grad_enabled(model.gradients):
        logits = model.build()(model.inputs()).logits
    if model.gradients:
        logits.backward(torch.ones_like(logits))


def record(model: Model, path: Path, dtypes: list[torch.dtype] | None) -> None:
    path.unlink(missing_ok=True)
    goldens.record(model.case(dtypes), path)


def check(model: Model, path: Path) -> None:
    result = goldens.check(model.case([BF16]), path, dtype=BF16)
    is_right = result.verdict == "precision" and result.culprit == FAULTY if model.faulty else result.ok
    if not is_right or not result.segmented:
        raise AssertionError(f"the check gave the wrong answer:\n{result}")


def measure(name: str, steps: list[str], folder: Path, all_lanes: bool) -> bool:
    model, path = MODELS[name], folder / f"{name}.h5"
    works = {
        "record": ("recording", partial(record, model, path, None if all_lanes else [BF16])),
        "pass": ("a passing check", partial(check, model, path)),
        "fail": ("a failing check with its blame", partial(check, replace(model, faulty=True), path)),
        "eager": ("a passing check of eager attention", partial(check, replace(model, attention="eager"), path)),
    }
    plain, met = in_fresh_process(partial(bare, model)), True
    print(f"{name}, the bare bf16 run: {plain.peak / 2**30:.2f} GiB, {plain.seconds:.0f} s", flush=True)
    for what, work in map(works.__getitem__, steps):
        cost = in_fresh_process(work)
        detail = f"{cost.peak / 2**30:.2f} GiB, {cost.seconds:.0f} s"
        met &= report(f"{name}, {what}", cost.peak / plain.peak, "x", MOST_RATIO, detail)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=list(MODELS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS[:3]))
    parser.add_argument("--all-lanes", action="store_true", help="record every lane, and not bf16 alone")
    parser.add_argument("--folder", type=Path, help="keep the goldens here, so that a later run can skip recording")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        met = [measure(name, options.steps, folder, options.all_lanes) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
