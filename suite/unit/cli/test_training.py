"""The commands, the reports and the pytest fixture, with a training case."""

import json
import re

from suite.unit.support.projects import ProjectTest, needs_pytest

LOOP = """
LR, STEPS = {lr}, {steps}

def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

def train(model, lane, foreach=False):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=foreach)
    for step, x in enumerate(torch.randn(STEPS, 8, 4)):
        optimizer.param_groups[0]["lr"] = LR if step >= 2 else 0.01
        with torch.autocast(lane.device_type, lane.dtype, enabled=lane.half):
            loss = (model(x) - x.sum(-1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield {{"loss": loss}}
"""
CASE = """
class Train(goldens.TrainingCase, dtypes=[torch.float32], devices=["cpu"]):
    def model(self):
        return net()
    def loop(self, model):
        return train(model, self.lane)
"""


class TrainingCommandsTest(ProjectTest):
    def loop(self, lr=0.01, steps=4, cases=CASE):
        self.write(LOOP.format(lr=lr, steps=steps), cases)

    def test_check_reports_the_step_in_words_in_json_and_on_a_curve(self):
        self.loop()
        self.goldens("record")
        self.goldens("check")
        self.loop(lr=0.005)
        out = self.goldens("check", "--json", "report.json", "--html", "report.html", status=1).out
        self.assertIn("at optimiser step 2, the hyperparameters changed", out)
        self.assertIn("lr of group 0 is 0.005, was 0.01", out)
        (check,) = json.loads((self.folder / "report.json").read_text(encoding="utf-8"))["checks"]
        self.assertEqual([check["result"][name] for name in ("step", "stage", "culprit")], [2, "hyperparameters", None])
        page = (self.folder / "report.html").read_text(encoding="utf-8")
        self.assertIn("first differs at step 2: hyperparameters", page)
        band, expected, found = (
            re.search(rf'class="{name}" points="([^"]*)"', page)[1].split() for name in ("band", "expected", "found")
        )
        self.assertEqual((len(band), len(expected)), (8, 4))
        self.assertEqual(found[:3], expected[:3])
        self.assertNotEqual(found[3], expected[3])

    def test_show_record_and_diff(self):
        self.loop()
        self.goldens("record")
        self.commit()
        self.assertIn("unchanged", self.goldens("record").out)
        shown = self.goldens("show", "Train").out
        self.assertIn("4 optimiser steps of 4 weights", shown)
        self.assertRegex(shown, r"step 3: lr 0.01, loss \d")
        self.loop(lr=0.005, steps=5)
        self.follow(self.goldens("check", status=1).out)
        self.goldens("check")
        changes = self.goldens("diff", status=1).out
        self.assertIn("the loop first differs at optimiser step 2 (hyperparameters): step 2 setting lr", changes)
        self.assertIn("optimiser steps: 4 became 5", changes)
        self.assertNotRegex(changes, "first in|is new")

    def test_audit_plants_faults_and_finds_a_module_that_is_not_trained(self):
        self.loop(steps=2)
        self.goldens("record")
        self.assertRegex(self.goldens("audit").out, r"\de-0[4-7]")
        unused = "model = net(); model[0].spare = torch.nn.Linear(2, 2); return model"
        self.loop(steps=2, cases=CASE.replace("return net()", unused))
        self.goldens("record")
        self.assertRegex(self.goldens("audit", status=1).out, r"0\.spare.*never called")

    def test_a_subclass_is_held_to_its_base(self):
        form = "class Form(Train, same_as=Train):\n    def loop(self, model):\n        {}\n"
        self.loop(cases=CASE + form.format("return train(model, self.lane, foreach=True)"))
        self.goldens("record")
        self.assertFalse(self.golden("Form").exists())
        self.unittest("test_scratch")
        self.loop(cases=CASE + form.format("pass"))
        self.assertIn("the loop takes 0 optimiser steps, was 4", self.unittest("test_scratch", status=1).out)

    def test_losing_autocast_fails_and_is_not_recorded_unasked(self):
        case = CASE.replace("torch.float32]", "torch.bfloat16], own_autocast=True")
        self.loop(cases=case)
        self.goldens("record")
        self.write(LOOP.format(lr=0.01, steps=4).replace("enabled=lane.half", "enabled=False"), case)
        self.assertIn("no longer runs under autocast", self.goldens("check", status=1).out)
        done = self.goldens("record", status=2)
        self.assertIn("bf16 lost accuracy", done.out + done.err)

    @needs_pytest
    def test_the_pytest_fixture(self):
        test = "def test_loop(check_golden):\n    check_golden(net, loop=train, dtypes=[torch.float32])\n"
        self.loop(cases=test)
        self.pytest("--goldens-record")
        self.pytest()
        self.loop(lr=0.005, cases=test)
        self.assertIn("lr of group 0 is 0.005, was 0.01", self.pytest(status=1).out)
