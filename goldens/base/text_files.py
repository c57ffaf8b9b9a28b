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
    """Yield the text that `read_text` returns, line by line. A long line comes in pieces, so memory stays bounded."""
    # Despite its module, detect_encoding() looks only at the first four bytes, and suits any text.
    with open(path, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
        line = 1
        try:
            while piece := text.readline(_LONGEST_PIECE):
                yield piece
                line += piece[-1] == "\n"
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            bad = error.object[error.start : error.end].hex(" ")
            raise ValueError(
                f"{path}, line {line}: cannot decode the bytes [{bad}] as {error.encoding.upper()}. Save it as UTF-8."
            ) from None
