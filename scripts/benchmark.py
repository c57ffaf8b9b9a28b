"""What a check costs, next to the bare run and to pytest-regressions.

    python scripts/benchmark.py [minilm] [half] [scaling] [medium]

Needs transformers and pytest-regressions, and downloads all-MiniLM-L6-v2. Exits 1 if a target is missed.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import goldens
from goldens.models import GPT, GPTConfig
from goldens.timing.ratio import ratio_of_timers

MEDIUM = Path(__file__).parents[1] / "data" / "configs" / "medium.yaml"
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


def medium() -> nn.Module:
    return GPT(GPTConfig.from_yaml(MEDIUM))


def stack_case(layers: int, width: int) -> goldens.Case:
    return goldens.Case("Stack", partial(stack, layers, width), partial(torch.randn, 16, width), dtypes=WIDE)


MINILM = goldens.Case("MiniLM", minilm, partial(torch.randint, 1000, 30000, (4, 64)), weights="keep")


def bare(case: goldens.Case, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Build, forward and backward."""
    model: Any = case.model()
    output = model.to(dtype).eval()(case.inputs())
    outputs = {"output": output} if isinstance(output, Tensor) else dict(output)
    torch.autograd.backward(list(outputs.values()), [torch.randn_like(tensor) for tensor in outputs.values()])
    return outputs | {name: parameter.grad for name, parameter in model.named_parameters()}


def peer(folder: Path, dtype: torch.dtype) -> None:
    """Records on its first call and checks on later ones, as the `ndarrays_regression` fixture does."""
    import pytest
    from pytest_regressions.ndarrays_regression import NDArraysRegressionFixture

    torch.manual_seed(0)
    # NumPy has no bfloat16.
    arrays = {k: (t.float() if dtype is torch.bfloat16 else t).detach().numpy() for k, t in bare(MINILM, dtype).items()}
    request = SimpleNamespace(
        config=SimpleNamespace(getoption=lambda *args, **kwargs: False), node=SimpleNamespace(cls=None)
    )
    name = str(dtype).removeprefix("torch.")
    recording = not (folder / f"{name}.npz").exists()
    try:
        NDArraysRegressionFixture(folder, folder, request).check(arrays, basename=name)
    except pytest.fail.Exception:  # It reports a first recording as a failure.
        if not recording:
            raise


def passes(case: goldens.Case, path: Path, dtype: torch.dtype = torch.float32) -> None:
    result = goldens.check(case, path, dtype=dtype)
    if not result.ok:
        raise AssertionError(str(result))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measured(work: Callable[[], object], warm_up: Callable[[], object] | None) -> tuple[float, int, int]:
    if warm_up:
        warm_up()
    before = peak_bytes()
    return seconds(work), peak_bytes(), before


def in_fresh_process(work: Callable[[], object], warm_up: Callable[[], object] | None = None) -> tuple[float, int, int]:
    """Seconds, the process's peak memory, and its peak before the work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, warm_up).result()


def report(what: str, value: float, unit: str, most: float, detail: str = "") -> bool:
    met = value <= most
    print(f"{what}: {value:.3g}{unit} (at most {most:g}{unit}: {'met' if met else 'MISSED'}) {detail}", flush=True)
    return met


def benchmark_minilm(folder: Path) -> list[bool]:
    path, run = folder / "minilm.h5", partial(bare, MINILM)
    run()
    ours = seconds(partial(goldens.record, MINILM, path))
    theirs = sum(seconds(partial(peer, folder, dtype)) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    check = partial(passes, MINILM, path)
    ratio = ratio_of_timers(partial(seconds, check), partial(seconds, run), budget_seconds=60)
    peer_ratio = statistics.median(seconds(partial(peer, folder, torch.float32)) / seconds(run) for _ in range(3))
    peaks = [statistics.median(in_fresh_process(work)[1] for _ in range(3)) for work in (check, run)]
    peer_megabytes = (folder / "float32.npz").stat().st_size / 1e6
    return [
        report("fp32 check over the bare run", ratio.ratio, "x", 1.5, f"{ratio}; the peer takes {peer_ratio:.3g}x"),
        report(
            "stored for four dtypes",
            path.stat().st_size / 1e3,
            " kB",
            800,
            f"the peer: {peer_megabytes:.0f} MB for fp32",
        ),
        report("peak memory over the bare run", peaks[0] / peaks[1], "x", 1.15, f"bare: {peaks[1] / 1e6:.0f} MB"),
        report(
            "recording over the peer's",
            ours / theirs,
            "x",
            2,
            f"{ours:.1f} s for four lanes, {theirs:.1f} s for its three",
        ),
    ]


def benchmark_half(folder: Path) -> list[bool]:
    """A half-precision lane is judged step by step, which takes a run in fp64 as well."""
    path, met = folder / "minilm.h5", []
    if not path.exists():
        goldens.record(MINILM, path)
    wide = partial(bare, MINILM, torch.float64)
    for dtype in (torch.float16, torch.bfloat16):
        check, half = partial(passes, MINILM, path, dtype), partial(bare, MINILM, dtype)
        ratio = statistics.median(seconds(check) / (seconds(half) + seconds(wide)) for _ in range(5))
        # Every process holds torch and transformers, which the sum of two peaks would count twice.
        rises = [
            peak - before for _, peak, before in (in_fresh_process(work, imported) for work in (check, half, wide))
        ]
        met += [
            report(f"{dtype} check over a bare half run and a bare fp64 run: time", ratio, "x", 1.5),
            report(f"{dtype} check over the same: rise of peak memory", rises[0] / sum(rises[1:]), "x", 1.5),
        ]
    return met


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
    for what, sizes in (("parameters", ((8, 810), (8, 2560))), ("modules", ((50, 256), (500, 256)))):
        checks, recordings, memory = [], [], []
        for layers, width in sizes:
            case, path = stack_case(layers, width), folder / f"{layers}x{width}.h5"
            recordings.append(seconds(partial(goldens.record, case, path)))
            checks.append(partial(passes, case, path))
            _, peak, before = in_fresh_process(checks[-1], partial(passes, tiny, tiny_path))
            memory.append(peak - before)
        # Ten is proportion. Falling out of the processor's cache costs up to half as much again.
        met += [
            report(f"10x the {what}: time to check", goldens.time_ratio(checks[1], checks[0]).ratio, "x", 15),
            report(f"10x the {what}: time to record", recordings[1] / recordings[0], "x", 15),
            report(f"10x the {what}: memory of a check", memory[1] / memory[0], "x", 15),
        ]
    return met


def benchmark_medium(folder: Path) -> list[bool]:
    case = goldens.Case("Medium", medium, partial(torch.randint, 0, 32768, (1, 16)), dtypes=WIDE)
    path = folder / "medium.h5"
    steps = {"record": partial(goldens.record, case, path)} | {
        f"check {d}": partial(passes, case, path, d) for d in WIDE
    }
    met = []
    for name, step in steps.items():
        took, peak, _ = in_fresh_process(step)
        met.append(report(f"medium.yaml, {name}: peak memory", peak / 2**30, " GiB", 24, f"{took:.0f} s"))
    return [*met, report("medium.yaml: stored", path.stat().st_size / 1e6, " MB", 3)]


def main() -> int:
    parts = {
        "minilm": benchmark_minilm,
        "half": benchmark_half,
        "scaling": benchmark_scaling,
        "medium": benchmark_medium,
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
