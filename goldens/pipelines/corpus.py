"""Next-token batches streamed from text files."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from goldens.base.text_files import iter_text
from goldens.base.wording import some_of
from goldens.pipelines.faults import require_integers
from goldens.pipelines.shuffling import shuffled

Tokenizer = Callable[[str], Any]
FilePath = str | os.PathLike[str]

_PACKAGED_TEXT = Path(__file__).with_name("sample.txt")
_PIECE_CHARACTERS = 1 << 16
_SHUFFLE_TOKENS = 1 << 20
_SHUFFLE_WINDOWS = 1 << 14


def get_dataloader(
    seq_len: int = 512,
    bsz: int = 32,
    files: FilePath | Iterable[FilePath] | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    num_workers: int = 0,
) -> "TextLoader":
    """Return a loader of next-token batches, streamed from text files in bounded memory.

    Args:
        seq_len: The number of tokens in a row.
        bsz: The number of rows in a batch.
        files: A path or several, read as one text. The default is a short packaged story.
        tokenizer: A function from a string to token ids, or a Hugging Face tokenizer. The default gives UTF-8 bytes.
            It is called on pieces of up to 65,536 characters, so turn off special tokens that it would add to each.
        seed: Chooses the shuffled order, which is the same on every machine and torch version.
        shuffle: Whether to shuffle the files, and the rows within a buffer of about a million tokens.
        epochs: How many passes to make. With None the loader is endless. Otherwise its last batch may be smaller.
        num_workers: The number of background processes. It does not change the batches.

    Returns:
        A `DataLoader` of int64 `X, Y`, each `[bsz, seq_len]`, with `Y` one token ahead. `next(loader)` works too.

    Raises:
        OSError: A file cannot be opened.
        ValueError: A number is out of range, a file is empty or is not text, or the text is shorter than one row.
        TypeError: `tokenizer` is not callable, or does not return a flat sequence of integers.

    Example:
        >>> x, y = next(get_dataloader(seq_len=16, bsz=4))
        >>> x.shape, torch.equal(x[:, 1:], y[:, :-1])
        (torch.Size([4, 16]), True)
    """
    require_integers(1, seq_len=seq_len, bsz=bsz, epochs=1 if epochs is None else epochs)
    require_integers(0, seed=seed, num_workers=num_workers)
    if tokenizer is not None and not callable(tokenizer):
        raise TypeError(f"tokenizer must be a function from text to token ids, not {type(tokenizer).__name__}.")
    paths = _readable_files(files)
    tokenizer = str.encode if tokenizer is None else tokenizer
    starts = _count_starts(paths, tokenizer, seq_len)
    windows = TextWindows(paths, tokenizer, seq_len, bsz, starts, seed, shuffle, epochs)
    # Without a generator of its own, a DataLoader draws from the caller's.
    return TextLoader(windows, bsz, num_workers=num_workers, generator=torch.Generator().manual_seed(seed))


class TextLoader(DataLoader):
    """A `DataLoader` that also answers `next(loader)`, as training scripts written for a generator expect."""

    _batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = iter(self)
        return next(self._batches)


@dataclass(eq=False)
class TextWindows(IterableDataset):
    """Single `x, y` windows. Workers take turns of `turn` windows, so batches of that size keep their order."""

    paths: Sequence[Path]
    tokenizer: Tokenizer
    seq_len: int
    turn: int
    starts: int
    seed: int
    shuffle: bool
    epochs: int | None

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        worker = get_worker_info()
        epochs = itertools.count() if self.epochs is None else range(self.epochs)
        for position, window in enumerate(itertools.chain.from_iterable(map(self._epoch, epochs))):
            if worker is None or position // self.turn % worker.num_workers == worker.id:
                yield torch.from_numpy(window[:-1].copy()), torch.from_numpy(window[1:])

    def _epoch(self, epoch: int) -> Iterator[np.ndarray]:
        # Each pass starts elsewhere, so a short text gives new windows. A coprime step visits every start.
        step = next(n for n in itertools.count(self.starts * 3 // 8 + 1) if math.gcd(n, self.starts) == 1)
        start = epoch * step % self.starts
        if not self.shuffle:
            return self._windows(self.paths, start)
        paths = shuffled(self.paths, f"files {self.seed} {epoch}", len(self.paths))
        buffer_size = max(2, min(_SHUFFLE_WINDOWS, _SHUFFLE_TOKENS // self.seq_len))
        return shuffled(self._windows(paths, start), f"windows {self.seed} {epoch}", buffer_size)

    def _windows(self, paths: Iterable[Path], start: int) -> Iterator[np.ndarray]:
        pending = np.empty(0, np.int64)
        found = False
        for tokens in _tokens(paths, self.tokenizer):
            pending = np.concatenate([pending, tokens])
            while start + self.seq_len < len(pending):
                # A view would keep its whole piece alive in the shuffle buffer.
                yield pending[start : start + self.seq_len + 1].copy()
                start += self.seq_len
                found = True
            used = min(start, len(pending))
            pending, start = pending[used:], start - used
        if not found:
            raise ValueError(f"{_names(self.paths)}: the text became too short while in use. Make the loader again.")


def _readable_files(files: FilePath | Iterable[FilePath] | None) -> list[Path]:
    if files is None:
        return [_PACKAGED_TEXT]
    paths = [Path(file).absolute() for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths:
        raise ValueError("files is empty. Check the pattern that made it, or pass None for the packaged text.")
    for path in paths:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file. Pass text files, such as sorted(folder.glob('*.txt')).")
        _require_text(path)
    return paths


def _require_text(path: Path) -> None:
    """Read the whole file now, which spares a failure hours into training."""
    characters = zeros = 0
    for piece in _pieces(path):
        characters += len(piece)
        zeros += piece.count("\0")
    if not characters:
        raise ValueError(f"{path} is empty. Add text to it, or leave it out.")
    if zeros * 8 > characters:
        raise ValueError(
            f"{path} is full of zero bytes: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )


def _count_starts(paths: Sequence[Path], tokenizer: Tokenizer, seq_len: int) -> int:
    """Count the offsets below `seq_len` at which a whole window fits."""
    length = 0
    for tokens in _tokens(paths, tokenizer):
        length += len(tokens)
        if length >= 2 * seq_len:
            return seq_len
    if length <= seq_len:
        raise ValueError(
            f"{_names(paths)}: the text has {length} tokens, shorter than one window of seq_len + 1 = {seq_len + 1}. "
            "Add text, or lower seq_len."
        )
    return length - seq_len


def _tokens(paths: Iterable[Path], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for path in paths:
        for piece in _pieces(path):
            yield _token_ids(tokenizer(piece), path)


def _pieces(path: Path) -> Iterator[str]:
    """Cut a file at line ends, else between words, at places that do not depend on its encoding."""
    pending = ""
    for text in iter_text(path):
        pending += text
        while len(pending) > _PIECE_CHARACTERS:
            end = pending.rfind("\n", 0, _PIECE_CHARACTERS) + 1 or pending.rfind(" ", 0, _PIECE_CHARACTERS)
            end = end if end > 0 else _PIECE_CHARACTERS
            yield pending[:end]
            pending = pending[end:]
    if pending:
        yield pending


def _token_ids(result: Any, path: Path) -> np.ndarray:
    # Hugging Face's two kinds of tokenizer wrap their ids.
    result = result.get("input_ids") if isinstance(result, Mapping) else getattr(result, "ids", result)
    if isinstance(result, Iterator):
        result = list(result)
    ids = np.frombuffer(result, np.uint8) if isinstance(result, bytes) else np.asarray(result)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{path}: the tokenizer returned {type(result).__name__} (dtype {ids.dtype}, shape {list(ids.shape)}). "
            "Make it return a flat sequence of integers."
        )
    return ids.astype(np.int64)


def _names(paths: Sequence[Path]) -> str:
    return some_of(list(map(str, paths)), 5)
