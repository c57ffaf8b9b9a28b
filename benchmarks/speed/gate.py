"""Count the timing gate's false alarms and misses while other processes keep every core busy.

Exits 1 on any false alarm, or if a 25% slowdown is caught less than 95% of the time. With several threads the gate may
also call the slowdown inconclusive, but must not pass it.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from tqdm import trange

from goldens.timing.gate import allowed_ratio, gate
from goldens.timing.hardware import hardware_kind
from goldens.timing.ratio import time_ratio

# It watches its parent, so that killing the benchmark leaves nothing spinning.
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


@contextmanager
def busy_cores(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        spinners = []
        for _ in range(count):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())]))
            stack.callback(spinner.kill)
            spinners.append(spinner)
        yield
        if any(spinner.poll() is not None for spinner in spinners):
            raise RuntimeError("a busy process ended early, so these figures are not from a loaded machine")


def workload(layers: int, x: torch.Tensor, weight: torch.Tensor) -> Callable[[], None]:
    def run() -> None:
        for _ in range(layers):
            (x @ weight).relu_()

    return run


def compare(title: str, candidate: Callable[[], None], baseline: Callable[[], None], runs: int) -> Counter[str]:
    """Gate `runs` fresh measurements against a stored ratio of 1."""
    limit = allowed_ratio(stored=1.0)
    results = [time_ratio(candidate, baseline, limit=limit) for _ in trange(runs, leave=False, disable=None)]
    verdicts: Counter[str] = Counter(gate(result, stored=1.0) for result in results)
    pairs = sorted(result.pairs for result in results)
    print(
        f"{title}: {verdicts['ok']} ok, {verdicts['slower']} slower, {verdicts['inconclusive']} inconclusive; "
        f"median {pairs[runs // 2]} pairs, most {pairs[-1]}"
    )
    return verdicts


def main() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="comparisons of each kind (default: 100)")
    parser.add_argument("--threads", type=int, default=1, help="torch's thread count (default: 1)")
    args = parser.parse_args()
    if min(args.runs, args.threads) < 1:
        parser.error("--runs and --threads must be at least 1")
    torch.set_num_threads(args.threads)
    x, weight = torch.randn(256, 256), torch.randn(256, 256)
    baseline = workload(4, x, weight)
    print(f"{hardware_kind('cpu')}; torch {torch.__version__}; {cores} busy processes")
    with busy_cores(cores):
        same = compare("unchanged", baseline, baseline, args.runs)
        slowed = compare("25% more work", workload(5, x, weight), baseline, args.runs)
    missed = slowed["slower"] < 0.95 * args.runs if args.threads == 1 else slowed["ok"] > 0
    return int(same["slower"] > 0 or missed)


if __name__ == "__main__":
    sys.exit(main())
