"""Finds the libraries whose code a run goes through, and their versions."""

import inspect
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from torch import Tensor

from goldens.run.dispatch.modes import Args, Kwargs
from goldens.run.execution import forward_and_backward
from goldens.run.hooks.source_lines import is_model_code
from goldens.run.probes import KernelProbe
from goldens.run.subject.builder import Subject

_NOT_INSTALLED = "not installed"


class Libraries(KernelProbe):
    """Notes the packages that the model's modules come from, and those that call an operation."""

    def __init__(self) -> None:
        self._modules: set[object] = set()

    @property
    def versions(self) -> dict[str, str]:
        packages = {str(module).partition(".")[0] for module in self._modules if is_model_code(str(module))}
        found = {package: library_version(package) for package in sorted(packages - {"goldens"})}
        return {package: version for package, version in found.items() if version != _NOT_INSTALLED}

    def after_forward(self, subject: Subject, roots: Mapping[str, Tensor]) -> None:
        self._modules.update(type(module).__module__ for module in subject.module.modules())

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        frame, modules = inspect.currentframe(), []
        while frame and frame.f_code is not forward_and_backward.__code__:
            modules.append(frame.f_globals.get("__name__"))
            frame = frame.f_back
        self._modules.update(modules if frame else ())  # Otherwise these are the frames of the test runner.
        return func(*args, **kwargs)


def library_version(package: str) -> str:
    """That of the code which is imported, if it says, since a checkout may stand in front of what is installed."""
    version = getattr(sys.modules.get(package), "__version__", None)
    if isinstance(version, str):
        return version
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _NOT_INSTALLED


def other_versions(recorded: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The recorded and the present version of each library that has changed."""
    pairs = {package: (version, library_version(package)) for package, version in recorded.items()}
    return {package: (was, now) for package, (was, now) in pairs.items() if was != now}
