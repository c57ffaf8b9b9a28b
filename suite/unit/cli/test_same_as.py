"""Every command, and pytest, understands a case that is held to another's golden."""

import json

from suite.unit.support.projects import ProjectTest, case_source, needs_pytest

PORT = """
class Port(Case, same_as=Net):
    scale = {scale}
    def model(self):
        return torch.nn.Sequential(Parts.model(self))
"""


class SameAs(ProjectTest):
    def setUp(self):
        super().setUp()
        self.port(1.0)

    def port(self, scale):
        self.write(case_source(), PORT.format(scale=scale))

    def files(self):
        return list(self.golden().parent.iterdir())

    def test_record_show_prune_and_audit(self):
        for arguments in (["check", "Port"], ["show", "Port"], ["audit", "Port"], ["record", "Port"]):
            done = self.goldens(*arguments, status=2 * (arguments[0] != "record"))
            self.assertIn("goldens record Net\n", done.out + done.err, arguments)
        self.follow(done.out)
        self.assertIn("2 cases: 2 unchanged", self.goldens("record").out)
        self.assertEqual(self.files(), [self.golden()])
        self.assertEqual(self.goldens("show", "Port").out, self.goldens("show", "Net").out)
        self.assertEqual(self.goldens("show", "*").out, self.goldens("show", "Net").out)
        self.assertIn("Every golden belongs to a case", self.goldens("prune").out)
        self.assertIn("1 case audited, 0 unreached", self.goldens("audit", "Port").out)

    def test_a_file_from_before_same_as_is_pruned(self):
        self.write(case_source(), case_source("Port"))
        self.goldens("record")
        self.port(1.0)
        self.assertIn(self.golden("Port").name, self.goldens("prune", "--delete").out)
        self.assertEqual(self.files(), [self.golden()])

    def test_each_shard_checks_its_own_cases_and_recording_cannot_hide_a_wrong_port(self):
        self.goldens("record")
        shards = [json.loads(self.goldens("check", "--shard", f"{n}/2", "--json").out)["checks"] for n in (1, 2)]
        self.assertEqual(sorted(check["case"] for checks in shards for check in checks), ["Net", "Net", "Port", "Port"])
        self.port(1.5)
        self.goldens("record", "--force")
        out = self.goldens("check", status=1).out
        self.assertIn("Port [cpu fp64]: the math changed in module 0.0", out)
        self.assertIn("output * self.scale", out)
        self.assertNotIn("goldens record", out)

    @needs_pytest
    def test_pytest(self):
        self.follow(self.pytest("-k", "Port", status=1).out)
        self.assertIn("4 passed", self.pytest().out)
        self.assertIn("2 cases: 2 unchanged", self.pytest("--goldens-record").out)
        self.assertEqual(self.files(), [self.golden()])
        self.port(1.5)
        self.assertIn("2 failed, 2 passed", self.pytest(status=1).out)

    @needs_pytest
    def test_a_port_runs_where_its_original_is_skipped(self):
        self.goldens("record")
        for mark in ("@pytest.mark.skipif(True, reason='no library')", "@unittest.skip('no library')"):
            self.write("import pytest", mark, case_source(body="def model(self): 1 / 0"), PORT.format(scale=1.5))
            self.assertIn("2 failed, 2 skipped", self.pytest(status=1).out)
            self.assertIn("Port [cpu fp64]: the math changed", self.goldens("check", status=1).out)
            self.assertIn("Every golden belongs to a case", self.goldens("prune").out)
