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
RESTORE = "Restore it from version control, or record it again with `goldens record --force`."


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
    if not data.startswith(MAGIC) or len(data) < SIZE:
        raise DamagedGolden(_why_not_a_golden(data))
    _, digest, version, length, index_offset, index_length = _HEAD.unpack_from(data)
    if hashlib.sha256(memoryview(data)[_SEALED_FROM:]).digest() != digest:
        if len(data) < length:
            raise DamagedGolden(f"is truncated or damaged: it has {len(data):,} of {length:,} bytes. {RESTORE}")
        raise DamagedGolden(f"is damaged: its checksum does not match. {RESTORE}")
    if version > VERSION:
        raise DamagedGolden(
            f"has format version {version}, newer than this release's {VERSION}. Upgrade torch-goldens."
        )
    if version < 1 or length != len(data):
        raise DamagedGolden(f"is damaged: its header is wrong. {RESTORE}")
    return Header(index_offset, index_length, version)


def _why_not_a_golden(data: bytes) -> str:
    if not data:
        return f"is empty. {RESTORE}"
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the golden itself. Run `git lfs pull`."
    if data.startswith(MAGIC[: len(data)]):
        return f"is truncated: it has only {len(data)} bytes. {RESTORE}"
    if data.startswith(MAGIC[:8]) and data[8:16].replace(b"\r", b"").startswith(b"\n\x1a\n"):
        return "had its line ends converted. Add `*.h5 binary` to .gitattributes, and record it again with --force."
    if data.startswith(b"\x89HDF"):
        return f"is an HDF5 file with no goldens header: another program wrote it. {RESTORE}"
    return f"is damaged, or is not a golden: its header is unknown. {RESTORE}"
