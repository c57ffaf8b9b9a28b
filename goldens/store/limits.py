"""Limits on a golden, well above real use, so that a hostile or broken file is refused quickly."""

MAX_FILE_BYTES = 2 * 2**30
MAX_INDEX_BYTES = 64 * 2**20
MAX_INDEX_DEPTH = 8
MAX_TENSORS = 250_000
MAX_LANES = 64
MAX_DIMENSIONS = 31
