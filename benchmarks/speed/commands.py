"""The part of benchmark.py that times whole commands, in projects of several sizes."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.speed.costs import Work, median_ratio, report, seconds

HEADER = "import goldens\nimport torch\nfrom torch import nn\n"
CASE = """
class {name}(goldens.GoldenCase):
    def model(self):
        return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32, eps=1e-5), nn.GELU(), nn.Linear(32, 4))

    def inputs(self):
        return torch.randn(16, 8)
"""
_PEAK_OF_A_CHECK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "goldens", "check"], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def project_of(cases: int, parent: Path) -> Path:
    """A project that holds the README's case so many times, ten to a file."""
    folder = parent / f"{cases} cases"
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").touch()
    for first in range(0, cases, 10):
        classes = [CASE.format(name=f"Net{number}") for number in range(first, min(first + 10, cases))]
        (folder / f"test_{first}.py").write_text("\n".join([HEADER, *classes]), encoding="utf-8")
    return folder


def python(folder: Path, *arguments: str) -> str:
    """Run Python there, and return what it printed on standard error."""
    return subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True, text=True).stderr


def command(folder: Path, *arguments: str) -> str:
    return python(folder, "-m", "goldens", *arguments)


def benchmark_commands(parent: Path) -> list[bool]:
    one, twenty, two_hundred, thousand = (project_of(cases, parent) for cases in (1, 20, 200, 1000))
    command(one, "record")
    recordings = [seconds(partial(command, folder, "record")) for folder in (twenty, two_hundred)]
    check, record = (partial(command, twenty, verb) for verb in ("check", "record"))
    among_many, among_few = (partial(command, folder, "record", "--force", "Net0") for folder in (thousand, twenty))
    comparisons: list[tuple[str, float, int, Work, Work]] = [
        (
            "checking the README's case over importing torch",
            1.5,
            5,
            partial(command, one, "check"),
            partial(python, one, "-c", "import torch"),
        ),
        ("recording one case among 1,000 over one among 20", 1.5, 3, among_many, among_few),
        ("recording 20 unchanged cases over checking them", 1.1, 5, record, check),
        ("10x the cases: time to check", 15, 1, partial(command, two_hundred, "check"), check),
    ]
    met = []
    for what, most, rounds, first, second in comparisons:
        ratio, times = median_ratio(first, second, rounds)
        met.append(report(what, ratio, "x", most, times))
    met.append(report("10x the cases: time to record", recordings[1] / recordings[0], "x", 15))
    peaks = [int(python(folder, "-c", _PEAK_OF_A_CHECK).split()[-1]) for folder in (twenty, two_hundred)]
    met.append(report("10x the cases: peak memory of a check", peaks[1] / peaks[0], "x", 15))
    for flag in ("--help", "--version"):
        imported = [
            line.rpartition("|")[2].strip()
            for line in python(one, "-X", "importtime", "-m", "goldens", flag).splitlines()
        ]
        met.append(report(f"goldens {flag}: imports of torch", imported.count("torch"), "", 0))
    return met
