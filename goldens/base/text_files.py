"""Read text as people save it: UTF-8, UTF-16 or UTF-32, with any line ends."""

import io
import json
import os
from collections.abc import Iterator

_LONGEST_PIECE = 1 << 16


def read_text(path: str | os.PathLike[str], limit: int | None = None) -> str:
    """Return a file's text, with LF line ends and no byte-order mark.

    Raises a `ValueError` that names the file if it cannot be decoded, or has more than `limit` characters.
    """
    text = io.StringIO()
    for piece in iter_text(path):
        text.write(piece)
        if limit is not None and text.tell() > limit:
            raise ValueError(f"{path} is longer than {limit:,} characters. Check that it is the file you meant.")
    return text.getvalue()


def iter_text(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the text that `read_text` returns, in pieces of bounded size."""
    # Despite its module, detect_encoding() looks only at the first four bytes, and suits any text.
    with open(path, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
        try:
            while piece := text.read(_LONGEST_PIECE):
                yield piece
        except UnicodeDecodeError as error:
            place = f"{path}, line {_undecodable_line(text)}" if text.seekable() else path
            bad = error.object[error.start : error.end].hex(" ")
            raise ValueError(
                f"{place}: cannot decode the bytes [{bad}] as {error.encoding.upper()}. Save it as UTF-8."
            ) from None


def _undecodable_line(text: io.TextIOWrapper) -> int:
    """Read the file again by lines, which is too slow to do always, and return the number of the one that fails."""
    text.seek(0)
    line = 1
    try:
        while piece := text.readline(_LONGEST_PIECE):
            line += piece.endswith("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return line
