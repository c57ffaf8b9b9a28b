"""Results as JUnit XML, which CI services show as a list of tests."""

from collections.abc import Sequence
from xml.etree import ElementTree

from goldens.base.wording import printable, printable_lines
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.report.causes import grouped
from goldens.report.data import counts

_TAGS = {FAILED: "failure", ERROR: "error", SKIPPED: "skipped"}


def as_junit(checks: Sequence[Checked]) -> str:
    """One suite for each case, and one test for each check. Control characters are escaped, since XML has none."""
    root = ElementTree.Element("testsuites", _totals(checks), name="goldens")
    for case, own in grouped(checks, lambda checked: checked.case).items():
        suite = ElementTree.SubElement(root, "testsuite", _totals(own), name=printable(case))
        for checked in own:
            test = ElementTree.SubElement(suite, "testcase", classname=printable(case), name=printable(checked.label))
            text = printable_lines(checked.message)
            if checked.status == PASSED:
                ElementTree.SubElement(test, "system-out").text = text
            else:
                ElementTree.SubElement(test, _TAGS[checked.status], message=text.partition("\n")[0]).text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode("ascii") + "\n"


def _totals(checks: Sequence[Checked]) -> dict[str, str]:
    ended = counts(checks)
    totals = {"tests": len(checks), "failures": ended[FAILED], "errors": ended[ERROR], "skipped": ended[SKIPPED]}
    return {name: str(count) for name, count in totals.items()}
