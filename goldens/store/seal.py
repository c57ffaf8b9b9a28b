"""The 512-byte HDF5 user block: a magic, the format version, the length, the index's place and a SHA-256."""

import hashlib
import struct
from typing import NamedTuple

from goldens.base.errors import DamagedGolden
from goldens.judge.golden import FORMAT

VERSION = FORMAT
SIZE = 512
# Like PNG's, the magic holds both kinds of line end, so that a conversion shows.
MAGIC = b"\x89GOLDENS\r\n\x1a\n"
_HEAD = struct.Struct("<12s32sIQQQ")
_SEALED_FROM = len(MAGIC) + 32


class Broken(DamagedGolden):
    """Damage that recording again would mend. Whoever knows the case adds that advice to the message."""


class Header(NamedTuple):
    index_offset: int
    index_length: int
    version: int


def seal(data: bytes, index_offset: int, index_length: int, version: int = VERSION) -> bytes:
    """Fill the user block of a finished HDF5 file."""
    rest = _HEAD.pack(MAGIC, b"", version, len(data), index_offset, index_length).ljust(SIZE, b"\0")[_SEALED_FROM:]
    digest = hashlib.sha256(rest)
    digest.update(memoryview(data)[SIZE:])
    return b"".join([MAGIC, digest.digest(), rest, memoryview(data)[SIZE:]])


def unseal(data: bytes) -> Header:
    """Verify every byte, and give the header."""
    if data.startswith(b"version https://git-lfs"):
        raise DamagedGolden("is a Git LFS pointer, not the golden itself. Run `git lfs pull`.")
    if not data.startswith(MAGIC) or len(data) < SIZE:
        raise Broken(_why_not_a_golden(data))
    _, digest, version, length, index_offset, index_length = _HEAD.unpack_from(data)
    if hashlib.sha256(memoryview(data)[_SEALED_FROM:]).digest() != digest:
        if len(data) < length:
            raise Broken(f"is truncated or damaged: it has {len(data):,} of {length:,} bytes.")
        raise Broken("is damaged: its checksum does not match.")
    if version > VERSION:
        raise DamagedGolden(
            f"has format version {version}, newer than this release's {VERSION}. Upgrade torch-goldens."
        )
    if version < 1 or length != len(data):
        raise Broken("is damaged: its header is wrong.")
    return Header(index_offset, index_length, version)


def _why_not_a_golden(data: bytes) -> str:
    if not data:
        return "is empty."
    if data.startswith(MAGIC[: len(data)]):
        return f"is truncated: it has only {len(data)} bytes."
    if data.startswith(MAGIC[:8]) and data[8:16].replace(b"\r", b"").startswith(b"\n\x1a\n"):
        return "had its line ends converted. Add `*.h5 binary` to .gitattributes."
    if data.startswith(b"\x89HDF"):
        return "is an HDF5 file with no goldens header: another program wrote it."
    return "is damaged, or is not a golden: its header is unknown."
