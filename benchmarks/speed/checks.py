"""What recording and checking cost, next to the bare run and to pytest-regressions.

    python -m benchmarks.speed.checks [minilm] [recording] [half] [gpt] [modules] [commands] [scaling] [billion]

Needs transformers and pytest-regressions, and downloads all-MiniLM-L6-v2. `billion` needs 20 GiB. Exits 1 if a target
is missed.
"""

import argparse
import statistics
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import goldens
from benchmarks.speed.commands import benchmark_commands
from benchmarks.speed.costs import in_fresh_process, median_ratio, report, seconds
from benchmarks.speed.profile_parts import print_parts
from goldens.base.torch_private import cpu_half_matmul_dtypes
from goldens.models import GPT, GPTConfig
from goldens.numerics.sketch import sketch
from goldens.run.dispatch.fast_half import in_fp32
from goldens.run.dispatch.modes import Intercept
from goldens.run.execution import execute
from goldens.run.hooks.boundaries import BoundaryProbe
from goldens.run.subject.builder import with_subject
from goldens.spec.lanes import Lane
from goldens.timing.ratio import ratio_of_timers

ROOT = Path(__file__).parents[2]
WIDE = (torch.float64, torch.float32)


def minilm() -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(minilm_folder())


def minilm_folder() -> str:
    """A local folder, so that no request to the hub pads the bare run's time."""
    from huggingface_hub import snapshot_download

    download = partial(
        snapshot_download, "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["config.json", "model.safetensors"]
    )
    try:
        return download(local_files_only=True)
    except OSError:
        return download()


def stack(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(module for _ in range(layers) for module in (nn.Linear(width, width), nn.Tanh())))


def gpt_case(layers: int, width: int, tokens: tuple[int, int], dtypes: tuple[torch.dtype, ...]) -> goldens.Case:
    medium = GPTConfig.from_yaml(ROOT / "data" / "configs" / "medium.yaml")
    config = replace(medium, n_layers=layers, d_model=width, d_ffn=4 * width, n_heads=width // medium.d_qkv)
    return goldens.Case("GPT", partial(GPT, config), partial(torch.randint, 0, 32768, tokens), dtypes=dtypes)


def count_parameters(case: goldens.Case) -> int:
    with torch.device("meta"):
        model: Any = case.model()
    return sum(parameter.numel() for parameter in model.parameters())


def stack_case(layers: int, width: int) -> goldens.Case:
    return goldens.Case("Stack", partial(stack, layers, width), partial(torch.randn, 16, width), dtypes=WIDE)


def rows_of(output: Tensor, inputs: object) -> list[Tensor]:
    return list(output)


def outputs_case(count: int) -> goldens.Case:
    return replace(stack_case(1, 4096), inputs=partial(torch.randn, count, 4096), outputs=rows_of, model=nn.Tanh)


def loop(steps: int, model: nn.Module, lane: object) -> Iterator[Tensor]:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = (model(torch.randn(16, 256)) - torch.randn(16, 256)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def steps_case(steps: int) -> goldens.Case:
    return goldens.Case("Loop", partial(stack, 4, 256), loop=partial(loop, steps), dtypes=WIDE)


MINILM = goldens.Case("MiniLM", minilm, partial(torch.randint, 1000, 30000, (4, 64)), weights="keep")


def bare(case: goldens.Case, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Build, forward and backward."""
    model: Any = case.model()
    output = model.to(dtype).eval()(case.inputs())
    outputs = {"output": output} if isinstance(output, Tensor) else dict(output)
    torch.autograd.backward(list(outputs.values()), [torch.randn_like(tensor) for tensor in outputs.values()])
    return outputs | {name: parameter.grad for name, parameter in model.named_parameters()}


def peer(folder: Path) -> None:
    """Records on its first call and checks on later ones, as the `ndarrays_regression` fixture does."""
    import pytest
    from pytest_regressions.ndarrays_regression import NDArraysRegressionFixture

    torch.manual_seed(0)
    arrays = {name: tensor.detach().numpy() for name, tensor in bare(MINILM).items()}
    request = SimpleNamespace(
        config=SimpleNamespace(stash={}, getoption=lambda *args, **kwargs: False), node=SimpleNamespace(cls=None)
    )
    recording = not (folder / "peer.npz").exists()
    try:
        NDArraysRegressionFixture(folder, folder, request).check(arrays, basename="peer")
    except pytest.fail.Exception:  # It reports a first recording as a failure.
        if not recording:
            raise


def passes(case: goldens.Case, path: Path, dtype: torch.dtype = torch.float32) -> None:
    result = goldens.check(case, path, dtype=dtype)
    if not result.ok:
        raise AssertionError(str(result))


def over_bare_run(what: str, case: goldens.Case, path: Path) -> bool:
    check, run = partial(passes, case, path), partial(bare, case)
    ratio = ratio_of_timers(partial(seconds, check), partial(seconds, run), budget_seconds=30)
    met = report(f"{what}: fp32 check over the bare run", ratio.ratio, "x", 1.15, str(ratio))
    print_parts(check, ratio.ratio, 10)
    return met


def benchmark_minilm(folder: Path) -> list[bool]:
    path, run = folder / "minilm.h5", partial(bare, MINILM)
    goldens.record(MINILM, path)
    met = over_bare_run("MiniLM", MINILM, path)
    tensors = [*minilm().parameters(), *run().values()]
    reads: dict[str, Callable[[Tensor], object]] = {
        "reading": Tensor.sum,
        "sketching": partial(sketch, buckets=256),
        "a CRC-32 of": crc,
    }
    for what, read in reads.items():
        share, _ = median_ratio(partial(apply_to_each, read, tensors), run, 7)
        print(f"  {what} every weight and gradient once takes {share:.2f} of the bare run")
    peer(folder)
    peer_ratio, _ = median_ratio(partial(peer, folder), run, 3)
    print(
        f"  pytest-regressions takes {peer_ratio:.3g}x, and stores {(folder / 'peer.npz').stat().st_size / 1e6:.0f} MB"
    )
    peaks = [in_fresh_process(work).peak for work in (partial(passes, MINILM, path), run)]
    return [
        met,
        report("MiniLM: stored for four dtypes", path.stat().st_size / 1e3, " kB", 800),
        report("MiniLM: peak memory over the bare run", peaks[0] / peaks[1], "x", 1.15, f"of {peaks[1] / 1e6:.0f} MB"),
    ]


def crc(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().numpy().data)


def apply_to_each(function: Callable[[Tensor], object], tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor is not None:
            function(tensor.detach())


def benchmark_recording(folder: Path) -> list[bool]:
    """It has no target. The bare runs that recording cannot do without show how much of its time is its own."""
    dtypes = dtypes_of_runs(MINILM, folder / "counted.h5")
    floor = min(sum(seconds(partial(fastest_bare, MINILM, dtype)) for dtype in dtypes) for _ in range(2))
    recording = statistics.median(seconds(partial(goldens.record, MINILM, folder / f"{n}.h5")) for n in range(3))
    print(
        f"MiniLM: recording four dtypes takes {recording:.1f} s, which is {recording / floor:.2f}x its {len(dtypes)} "
        f"runs with a backward pass when bare; {dtypes.count(torch.float64)} of them are in fp64"
    )
    print_parts(partial(goldens.record, MINILM, folder / "profiled.h5"), recording / floor)
    return []


def dtypes_of_runs(case: goldens.Case, path: Path) -> list[torch.dtype]:
    """Record a case, and give the dtype of each backward pass that this took."""
    dtypes: list[torch.dtype] = []

    def watched(output: Any, inputs: object) -> Any:
        output[0].register_hook(lambda gradient: dtypes.append(gradient.dtype))
        return output

    goldens.record(replace(case, outputs=watched), path)
    return dtypes


def fastest_bare(case: goldens.Case, dtype: torch.dtype) -> None:
    """A bare run. Where the CPU has no matmul for a half dtype, its products are made in fp32, as recording does."""
    with Intercept(in_fp32) if dtype not in (*WIDE, *cpu_half_matmul_dtypes()) else nullcontext():
        bare(case, dtype)


def benchmark_gpt(folder: Path) -> list[bool]:
    case = gpt_case(5, 512, (4, 64), (torch.float32,))
    goldens.record(case, folder / "gpt.h5")
    return [over_bare_run(f"seeded GPT of {count_parameters(case) / 1e6:.0f}M parameters", case, folder / "gpt.h5")]


def benchmark_modules(folder: Path) -> list[bool]:
    case, path = replace(stack_case(1500, 16), dtypes=MINILM.dtypes), folder / "modules.h5"
    recording = seconds(partial(goldens.record, case, path))
    check = statistics.median(seconds(partial(passes, case, path)) for _ in range(3))
    lanes = check + sum(seconds(partial(passes, case, path, d)) for d in (torch.float64, torch.float16, torch.bfloat16))
    detail = f"{recording:.1f} s against {check:.2f} s; {recording / lanes:.1f}x a check of all four lanes"
    met = report("3,000 small modules: recording over one fp32 check", recording / check, "x", 15, detail)
    print_parts(partial(goldens.record, case, folder / "profiled modules.h5"), recording / check)
    model = mock.Mock(wraps=partial(stack, 2, 16))
    goldens.record(replace(case, model=model), folder / "counted.h5")
    plain, hooked = (
        statistics.median(seconds(partial(unmeasured_run, case, probes)) for _ in range(3)) / check
        for probes in ([], [IdleHooks()])
    )
    print(
        f"  recording builds and seeds the model {model.call_count} times. With nothing measured, a build and a run "
        f"take {plain:.2f} of a check, and {hooked:.2f} with hooks that do nothing"
    )
    return [met]


class IdleHooks(BoundaryProbe):
    def crossed(self, event: object, tensor: Tensor) -> None:
        return None


def unmeasured_run(case: goldens.Case, probes: Sequence[BoundaryProbe]) -> None:
    with_subject(case, Lane.of("cpu", torch.float32), partial(execute, probes=probes, draws=False))


def benchmark_half(folder: Path) -> list[bool]:
    """A half-precision lane is judged segment by segment, which takes a run in fp64 as well."""
    path, met = folder / "minilm.h5", []
    if not path.exists():
        goldens.record(MINILM, path)
    wide = partial(bare, MINILM, torch.float64)
    for dtype in (torch.float16, torch.bfloat16):
        check, half = partial(passes, MINILM, path, dtype), partial(bare, MINILM, dtype)
        both = partial(seconds_in_turn, half, wide)
        ratio = ratio_of_timers(partial(seconds, check), both, budget_seconds=60)
        what = f"{dtype} check over a bare half run and a bare fp64 run"
        met.append(report(f"{what}: time", ratio.ratio, "x", 1.5, str(ratio)))
        print_parts(check, ratio.ratio, 5)
        # Every process holds torch and transformers, which the sum of two peaks would count twice.
        rises = [in_fresh_process(work, imported).rise for work in (check, half, wide)]
        met.append(report(f"{what}: rise of peak memory", rises[0] / sum(rises[1:]), "x", 1.5))
    return met


def seconds_in_turn(*works: Callable[[], object]) -> float:
    return sum(map(seconds, works))


def imported() -> None:
    """Load the libraries that a check and a bare run use, by running a tiny model of MiniLM's kind."""
    import transformers

    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=12, vocab_size=30000)
    case = replace(MINILM, model=partial(transformers.BertModel, config), dtypes=WIDE)
    with tempfile.TemporaryDirectory() as folder:
        goldens.record(case, Path(folder, "tiny.h5"))


def benchmark_scaling(folder: Path) -> list[bool]:
    tiny, tiny_path = stack_case(1, 8), folder / "tiny.h5"
    goldens.record(tiny, tiny_path)
    met = []
    for what, cases in {
        "parameters": [stack_case(8, 810), stack_case(8, 2560)],
        "modules": [stack_case(50, 256), stack_case(500, 256)],
        "outputs": [outputs_case(200), outputs_case(2000)],
        "steps": [steps_case(10), steps_case(100)],
    }.items():
        checks, recordings, memory = [], [], []
        for size, case in enumerate(cases):
            path = folder / f"{what} {size}.h5"
            recordings.append(seconds(partial(goldens.record, case, path)))
            checks.append(partial(passes, case, path))
            memory.append(in_fresh_process(checks[-1], partial(passes, tiny, tiny_path)).rise)
        # Ten is proportion. Falling out of the processor's cache costs up to half as much again.
        met += [
            report(f"10x the {what}: time to check", median_ratio(checks[1], checks[0], 5)[0], "x", 15),
            report(f"10x the {what}: time to record", recordings[1] / recordings[0], "x", 15),
            report(f"10x the {what}: memory of a check", memory[1] / memory[0], "x", 15),
        ]
    return met


def benchmark_billion(folder: Path) -> list[bool]:
    dtypes = (*WIDE, torch.bfloat16)
    case, path = gpt_case(56, 1024, (1, 4), dtypes), folder / "billion.h5"
    steps = {"record": partial(goldens.record, case, path)} | {
        f"check {dtype}": partial(passes, case, path, dtype) for dtype in dtypes
    }
    model, met = f"GPT of {count_parameters(case) / 1e6:,.0f}M parameters", []
    for name, step in steps.items():
        cost = in_fresh_process(step)
        met.append(report(f"{model}, {name}: peak memory", cost.peak / 2**30, " GiB", 20, f"{cost.seconds:.0f} s"))
    return [*met, report(f"{model}: stored", path.stat().st_size / 1e6, " MB", 3)]


def main() -> int:
    parts = {
        "minilm": benchmark_minilm,
        "recording": benchmark_recording,
        "half": benchmark_half,
        "gpt": benchmark_gpt,
        "modules": benchmark_modules,
        "commands": benchmark_commands,
        "scaling": benchmark_scaling,
        "billion": benchmark_billion,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    chosen = parser.parse_args().parts or list(parts)
    if not set(chosen) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print(f"torch {torch.__version__}, numpy {np.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        results = [met for name in chosen for met in parts[name](Path(scratch))]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
