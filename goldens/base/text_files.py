"""Read text as people save it: UTF-8, or UTF-16 and UTF-32 with a byte-order mark, with any line ends."""

import codecs
import io
import os
from collections.abc import Iterator

_CHUNK_BYTES = 1 << 16
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str | os.PathLike[str], limit: int | None = None) -> str:
    """Return a file's text with LF line ends and no byte-order mark.

    Raises `ValueError`, naming the file, if it cannot be decoded or has more than `limit` bytes.
    """
    return "".join(iter_text(path, limit))


def iter_text(path: str | os.PathLike[str], limit: int | None = None) -> Iterator[str]:
    """Yield `read_text`'s result in pieces of bounded size. Where a piece ends depends on the encoding."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        chunk = file.read(_CHUNK_BYTES)
        mark, encoding = _detect_encoding(name, chunk)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        size, line = len(chunk), 1
        chunk = chunk[len(mark) :]
        while True:
            if limit is not None and size > limit:
                raise ValueError(f"{name} is larger than {limit:,} bytes. Check that it is the file you meant.")
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                raise _undecodable(name, encoding, line, error) from None
            if text:
                yield text
            if not chunk:
                return
            line += text.count("\n")
            chunk = file.read(_CHUNK_BYTES)
            size += len(chunk)


def _detect_encoding(name: str, head: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return mark, encoding
    # Unmarked UTF-16 of Latin text is valid UTF-8, so decoding alone would misread it silently.
    if head.count(0) * 8 > len(head):
        raise ValueError(
            f"{name} is full of zero bytes: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )
    return b"", "utf-8"


def _undecodable(name: str, encoding: str, line: int, error: UnicodeDecodeError) -> ValueError:
    line += error.object[: error.start].decode(encoding, "replace").count("\n")
    bad = error.object[error.start : error.end].hex(" ")
    return ValueError(f"{name}, line {line}: cannot decode the bytes [{bad}] as {encoding.upper()}. Save it as UTF-8.")
