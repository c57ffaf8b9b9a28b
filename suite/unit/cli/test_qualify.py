"""`goldens qualify` on the CPU, with a few of its models."""

import argparse
import io
import json
import unittest
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from unittest import mock

import torch

from goldens import GoldenError, Unavailable, __version__
from goldens.cli.commands import qualify
from goldens.qualify import trials


def run_qualify(*arguments):
    """The exit status, stdout and stderr."""
    parser, out, err = argparse.ArgumentParser(), io.StringIO(), io.StringIO()
    qualify.add_arguments(parser)
    with redirect_stdout(out), redirect_stderr(err):
        status = qualify.run(parser.parse_args(arguments))
    return status, out.getvalue(), err.getvalue()


def checks_changed_by(change):
    check = trials.check
    return mock.patch.object(trials, "check", lambda *args, **options: change(check(*args, **options)))


QUICK = ("embedding", "--device", "cpu", "--dtype", "fp32")


class QualifyTest(unittest.TestCase):
    def test_the_cpu_qualifies_and_json_has_every_share(self):
        status, out, err = run_qualify("attention", "norms", "--device", "cpu", "--dtype", "fp32", "--json")
        self.assertEqual(status, 0, err)
        self.assertIn("6 of 6 planted faults caught", err)
        self.assertRegex(err, r"\nattention +\d+\.\d%\n")
        self.assertEqual(json.loads(out)["software"]["goldens"], __version__)
        trials = {(trial["model"], trial["condition"]): trial for trial in json.loads(out)["trials"]}
        self.assertEqual(trials["attention", "flash attention"]["ending"], "passed")
        self.assertEqual(trials["attention", "cuDNN attention"]["ending"], "skipped")
        self.assertGreater(trials["norms", "rounded as TF32 is"]["share"], 1)
        plain, other = (trials["norms", name]["shares"] for name in ("default kernels", "channels last"))
        self.assertTrue(0 < plain["buffer batch.running_var"] < 1)
        self.assertNotEqual(plain, other)

    def test_a_half_lane_reports_its_worst_step(self):
        status, out, err = run_qualify("embedding", "--device", "cpu", "--dtype", "bf16", "--json")
        self.assertEqual(status, 0, err)
        self.assertTrue(0 < json.loads(out)["trials"][0]["shares"]["worst step"] < 1)

    def test_a_fault_that_passes_is_a_miss(self):
        with mock.patch.dict(trials.FAULT_SIZES, {torch.float32: 1e-9}):
            status, out, _ = run_qualify(*QUICK)
        self.assertEqual(status, 1)
        self.assertIn("MISS: embedding [cpu fp32], output wrong by 1e-09\n  the fault in mix passed", out)
        self.assertIn("cpu does not qualify", out)

    def test_a_wrong_culprit_is_a_miss(self):
        with checks_changed_by(lambda result: replace(result, culprit="head")):
            status, out, _ = run_qualify(*QUICK)
        self.assertEqual((status, out.count("the fault in mix was blamed on head")), (1, 3))

    def test_bad_arguments(self):
        self.assertRaisesRegex(GoldenError, "no model 'conv'.*convolution", run_qualify, "conv")
        self.assertRaisesRegex(Unavailable, "no cuda:99 device", run_qualify, "--device", "cuda:99")
