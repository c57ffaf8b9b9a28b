"""Times the pairing of a port of SmolLM2-135M against the model's fp64 run. It needs transformers and the checkpoint.

    python -m benchmarks.accuracy.ports_speed [--tokens N]

torch's own fp32 run stands in for the port: its tensors get other names, another order and time first. The exit status
is 1 if pairing 500 tensors takes over 10 fp64 runs, or over 12 times as long as pairing 50.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import goldens
from goldens.foreign.comparison import paired
from goldens.foreign.given import with_original
from goldens.foreign.survey import Surveyor
from goldens.half.probes import in_fp64
from goldens.run.execution import execute
from goldens.run.executors.eager import ForwardOnly

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M"


def model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32, use_cache=False)


def saved_tensors(ids: Tensor) -> list[Tensor]:
    """The logits, and then what each module returns and each product reads, shuffled."""
    net = model()
    saved: list[Tensor] = []

    def keep(module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
        read = args[:1] if isinstance(module, torch.nn.Linear) else ()
        saved.extend(t.transpose(0, 1).contiguous() for t in (*read, output) if isinstance(t, Tensor))

    for module in net.model.modules():
        module.register_forward_hook(keep)
    with torch.no_grad():
        logits = net(ids).logits
    random.Random(0).shuffle(saved)
    return [logits, *saved]


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def bare_forward(ids: Tensor) -> float:
    """The seconds of an fp64 forward pass of a model that is already built."""
    net = model().double()
    return min(seconds(lambda: net(ids)) for _ in range(2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32, help="in each of two rows")
    tokens = parser.parse_args().tokens
    case = goldens.Case("SmolLM2", model, lambda: torch.randint(49152, (2, tokens)))
    ids = torch.from_numpy(goldens.dump(case)["input 0"])
    saved, bare = saved_tensors(ids), bare_forward(ids)
    few, many = ({f"t{index}": tensor for index, tensor in enumerate(saved[:count])} for count in (50, 500))

    def fp64_run() -> None:
        with_original(case, torch.float32, lambda built: execute(in_fp64(built), ForwardOnly(), draws=False))

    run = min(seconds(fp64_run) for _ in range(2))
    of_few, of_many = (seconds(partial(paired, Surveyor(case, torch.float32, each))) for each in (few, many))
    results = []
    whole = seconds(lambda: results.append(goldens.compare(case, many)))
    print(f"{results[0].headline}, of {len(many)}")
    print(f"building the model and running it forward in fp64: {run:.2f} s")
    print(f"pairing 500 tensors: {of_many / run:.2f} such runs, and {of_many / of_few:.2f} times as long as 50")
    print(f"all of compare: {whole / run:.2f} such runs")
    print(f"over a bare forward pass: pairing {of_many / bare:.1f}, and all of compare {whole / bare:.1f}")
    return int(not results[0].ok or of_many > 10 * run or of_many > 12 * of_few)


if __name__ == "__main__":
    sys.exit(main())
