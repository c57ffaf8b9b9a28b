"""A stand-in for assertWarnsRegex, which probes every loaded module and so makes some of transformers' raise."""

import re
import warnings
from contextlib import contextmanager


@contextmanager
def warns(category, pattern):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if issubclass(warning.category, category)]
    if not any(re.search(pattern, message) for message in messages):
        raise AssertionError(f"no {category.__name__} matches {pattern!r} among {messages}")
