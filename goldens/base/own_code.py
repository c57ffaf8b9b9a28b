"""Tells goldens' own machinery from the code that it tests."""

_TESTED_CODE = ("goldens.models.", "goldens.pipelines.", "goldens.qualify.")
"""These hold models and loops, which are run like a user's."""


def is_machinery(module_name: object) -> bool:
    name = str(module_name)
    return name.startswith("goldens.") and not name.startswith(_TESTED_CODE)
