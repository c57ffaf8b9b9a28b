"""`invariants=` under the commands and pytest."""

from suite.unit.support.projects import ProjectTest

SOURCE = """
import goldens, torch
from goldens.invariants import BatchIndependent, Causal

OPTIONS = {"dtypes": [torch.float32], "devices": ["cpu"], "invariants": [Causal(), BatchIndependent()]}

def leaky(x):
    return x + x.roll(-1, 1)

class Net(goldens.GoldenCase, **OPTIONS):
    def model(self):
        return leaky

    def inputs(self):
        return torch.randn(3, 6)

def test_function(check_golden):
    check_golden(lambda: leaky, lambda: torch.randn(3, 6), **OPTIONS)
"""


class AsTests(ProjectTest):
    def test_each_invariant_is_a_test_that_recording_cannot_silence(self):
        self.write(SOURCE, header="")
        self.pytest("--goldens-record")
        out = self.goldens("check", "--html", "report.html", status=1).out
        self.assertRegex(out, r"an earlier position sees a later one.*\n.*test_scratch.py:\d+")
        self.assertIn("2 passed, 1 failed", out)
        self.assertIn("causal", (self.folder / "report.html").read_text())
        out = self.pytest(status=1).out
        self.assertIn("2 failed, 2 passed", out)

    def test_anything_else_in_the_list_is_refused(self):
        self.write(SOURCE.replace("Causal(), ", "Causal, "), header="")
        done = self.goldens("check", status=2)
        self.assertIn("invariants must be a list such as", done.out + done.err)
