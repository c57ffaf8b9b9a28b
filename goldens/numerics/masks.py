"""The sizes from which a value is taken for a mask's entry. Each dtype has its own, so it is never compared."""

MASKED = 1e30
"""In an fp64 run, where a mask made from the dtype's least value is far beyond any real one."""
MASKED_IN_ANY_DTYPE = 6e4
"""Where the run may be in any lane. It is just inside fp16's range."""
MASKED_BY_HAND = 1e4
"""The smallest constant that people write in place of infinity."""
