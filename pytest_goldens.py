"""The pytest plugin of goldens.

pytest loads this module in every project of the environment. So it imports goldens, and with it torch, only once a
run has a golden test, a --goldens option or GOLDENS_REQUIRE. The work is done in goldens.harness.pytest.plugin.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from goldens.harness.pytest.fixture import CheckGolden
    from goldens.harness.pytest.plugin import Plugin

_PLUGIN = pytest.StashKey["Plugin"]()
_RECORDING_OPTIONS = ("same_numbers", "force", "accept_precision", "calibrate", "timings")
_OPTIONS = ("record", "device", "dtype", "html", *_RECORDING_OPTIONS)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("goldens", "golden-output tests for PyTorch").addoption
    add("--goldens-record", action="store_true", help="record the selected goldens that are missing or out of date")
    add("--goldens-same-numbers", action="store_true", help="when recording, accept only numbers that are the same")
    add("--goldens-force", action="store_true", help="when recording, record up-to-date and damaged goldens too")
    add("--goldens-accept-precision", action="store_true", help="when recording, accept lost accuracy")
    add("--goldens-calibrate", metavar="DEVICE", help="when recording, add this device's own noise")
    add("--goldens-timings", action="store_true", help="when recording, store this hardware's timing ratios")
    add("--goldens-device", action="append", metavar="DEVICE", help="check only this device; may be repeated")
    add("--goldens-dtype", action="append", metavar="DTYPE", help="check only this dtype; may be repeated")
    add("--goldens-html", metavar="FILE", help="write the results of the golden tests as one page")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Remove the last run's page before a broken conftest.py can end this run."""
    options = early_config.known_args_namespace
    if options.goldens_html and not (options.collectonly or options.help):
        from goldens.base.errors import GoldenError
        from goldens.harness.report_files import discard_report

        with suppress(GoldenError):  # The plugin reports it.
            discard_report(options.goldens_html)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Watcher(config))
    given = [name for name in _OPTIONS if config.getoption(f"goldens_{name}")]
    if "record" not in given and (idle := [name for name in given if name in _RECORDING_OPTIONS]):
        raise pytest.UsageError(f"--goldens-{idle[0].replace('_', '-')} does nothing without --goldens-record.")
    if given or os.environ.get("GOLDENS_REQUIRE", "").strip():  # It must hold even if no golden test is collected.
        _plugin(config)


@pytest.fixture
def check_golden(_goldens_checker: "CheckGolden") -> "CheckGolden":
    """Hold a model to a golden that is named after this test: `check_golden(model=build, inputs=make)`.

    It takes the arguments of `goldens.Case`. `pytest --goldens-record` writes the golden.
    """
    return _goldens_checker


@pytest.fixture
def _goldens_checker(request: pytest.FixtureRequest) -> "CheckGolden":
    """Its name tells our check_golden from a project's own fixture of that name."""
    return _plugin(request.config).checker(request.node)


class _Watcher:
    """Loads the plugin at the first sign of a golden test."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        is_case = isinstance(item, pytest.Function) and hasattr(item.cls, "_golden_info")
        if is_case or "_goldens_checker" in getattr(item, "fixturenames", ()):
            _plugin(self.config).adopt(item)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "goldens"):  # Under xdist, this is all that the controller sees of the tests.
            _plugin(self.config).summary.add(report)


def _plugin(config: pytest.Config) -> "Plugin":
    if _PLUGIN not in config.stash:
        from goldens.harness.pytest.plugin import Plugin

        config.stash[_PLUGIN] = Plugin(config)
    return config.stash[_PLUGIN]
