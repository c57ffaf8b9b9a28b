"""Mutate the shipped configs and feed them to GPTConfig.from_yaml.

Each mutant must be refused quickly with a short ValueError that names the file, or be read as PyYAML reads it.
Exits 1 at the first that is not, and prints its bytes.
"""

import argparse
import dataclasses
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import yaml

from goldens.base.text_files import read_text
from goldens.models import GPTConfig
from goldens.models.flat_yaml import MAX_CHARACTERS

CONFIGS = Path(__file__).resolve().parents[2] / "data" / "configs"
SLOW_CPU_SECONDS = 2.0
LONGEST_MESSAGE = 500
PIECES = [
    *"[]{}:,-?|>#&*!%@`'\"\\ \t\r\n\0\x1b\x85\xa0\u2028\ufeff\u0663\u017f\U0001f600_.+0",
    *("---\n", "...\n", "%YAML 1.1\n", "%TAG ! x\n", "<<: ", "? ", "- ", ": ", "&a ", "*a", "&b [*a, *a]", "|\n ", "~"),
    *("!!int ", "!!float ", "!!bool ", "!!str ", "!!binary ", "!!python/name:len ", "!<%ff> ", "! "),
    *(".nan", ".inf", "1e999", "1e-1", "-1", "0x10", "010", "1:30", "1_0", "2001-02-30", "null", "yes", "Off"),
    *('"\\UFFFFFFFF"', '"\\ud800"', '"\\x', "dropout", "n_heads: 2\n"),
]


def mutate(text: str, rng: random.Random) -> bytes:
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        lines = text.splitlines(keepends=True) or [""]
        row, at, piece = rng.randrange(len(lines)), rng.randint(0, len(text)), rng.choice(PIECES)
        key, _, value = lines[row].partition(": ")
        if rng.random() < 0.02:
            piece *= rng.choice((100, 5_000, MAX_CHARACTERS - 1_000)) // len(piece)
        new_lines = ("", lines[row] * 2, piece + lines[row], f"{key}: {piece}\n", f"{key}: {piece}{value}")
        text = rng.choice(
            (
                text[:at] + piece + text[at:],
                text[:at] + text[at + rng.randint(1, 8) :],
                "".join(rng.sample(lines, len(lines))),
                *("".join([*lines[:row], line, *lines[row + 1 :]]) for line in new_lines),
            )
        )
    data = bytearray(text.encode(rng.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16"))))
    if data and rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.05 else data)


def examine(path: Path) -> str:
    """Return "read" or "refused", or raise if the reader misbehaved."""
    start = time.process_time()
    try:
        config = GPTConfig.from_yaml(path)
    except ValueError as error:
        message = str(error)
        if str(path) not in message or len(message) > LONGEST_MESSAGE + len(str(path)) or not message.isprintable():
            raise AssertionError(f"a poor message: {message[:1000]!r}") from error
        return "refused"
    finally:
        if time.process_time() - start > SLOW_CPU_SECONDS:
            raise AssertionError("the reader was slow")
    # BaseLoader leaves every value as text, so this second opinion shares none of the reader's conversions.
    text = read_text(path).replace("\t", " ").replace("\xa0", " ")
    (plain,) = (document for document in yaml.load_all(text, yaml.BaseLoader) if document)
    for key, value in dataclasses.asdict(config).items():
        word = plain.pop(key)
        if value != (yaml.safe_load(word.lower()) if isinstance(value, bool) else type(value)(word)):
            raise AssertionError(f"{key}: {word} was read as {value}")
    if plain:
        raise AssertionError(f"ignored {plain}")
    return "read"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long to run (default: 600)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    samples = [read_text(path) for path in sorted(CONFIGS.glob("*.yaml"))]
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mutant.yaml"
        while time.monotonic() < deadline:
            data = mutate(rng.choice(samples), rng)
            path.write_bytes(data)
            try:
                outcomes[examine(path)] += 1
            except Exception as error:
                print(f"seed {args.seed}, mutant {outcomes.total()}: {error!r}\n{data[:2000]!r}")
                return 1
    print(f"{outcomes.total():,} mutants: {outcomes['read']:,} read, {outcomes['refused']:,} refused, no fault")
    return 0


if __name__ == "__main__":
    sys.exit(main())
