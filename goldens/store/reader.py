"""Reads a golden from its bytes, with the decoder of its format version.

The index gives each dataset's offset, so the HDF5 library never parses a file. That library can crash or hang on a
malformed one, follows external links, and reads a virtual dataset with no source as zeros.
"""

from goldens.judge.golden import Golden
from goldens.store import format_1, format_2, format_3, format_4, seal
from goldens.store.index import read_index

_DECODERS = {1: format_1.decode, 2: format_2.decode, 3: format_3.decode, 4: format_4.decode}


def decode(data: bytes) -> Golden:
    header = seal.unseal(data)
    return _DECODERS[header.version](data, read_index(data, header.index_offset, header.index_length))
