"""Show that the text loader's memory does not grow with the corpus. Needs Linux or macOS.

Each corpus is read to its end in a fresh process. Exits 1 if the larger one raises the peak by more than 5%.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ALLOWED_RATIO = 1.05
MB = 1_000_000


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MB


def read_corpus(path: Path) -> tuple[float, float, int, float]:
    # Imported here because a child process starts from its parent's peak.
    from goldens.pipelines import get_dataloader

    imported, start = peak_megabytes(), time.perf_counter()
    tokens = sum(x.numel() for x, _ in get_dataloader(files=path, epochs=1))
    return peak_megabytes(), imported, tokens, time.perf_counter() - start


def write_corpus(path: Path, megabytes: int) -> None:
    with path.open("wb") as file:
        for block in range(megabytes):
            file.write(f"Block {block:>8} of a corpus with ordinary lines.\n".encode().rjust(50) * (MB // 50))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 500], metavar=("SMALL", "LARGE"))
    small, large = parser.parse_args().megabytes
    if not 0 < small < large:
        parser.error("--megabytes takes two positive sizes, the smaller first")
    peaks = []
    print("corpus MB  peak MB  above imports MB       tokens  million tokens/s")
    for megabytes in (small, large):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            path = Path(folder, "corpus.txt")
            write_corpus(path, megabytes)
            peak, imported, tokens, seconds = pool.submit(read_corpus, path).result()
        print(f"{megabytes:>9} {peak:>8.1f} {peak - imported:>17.1f} {tokens:>12,} {tokens / seconds / 1e6:>17.1f}")
        peaks.append(peak)
    ratio = peaks[1] / peaks[0]
    print(f"peak memory ratio {ratio:.3f} (allowed {ALLOWED_RATIO})")
    return int(ratio > ALLOWED_RATIO)


if __name__ == "__main__":
    sys.exit(main())
