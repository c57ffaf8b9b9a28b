import importlib.util
import math
import random
import sys
import unittest
import warnings
from collections import OrderedDict

import torch
from torch import nn

from goldens import GoldenError, record
from goldens.audit.auditor import SIZES, audit, smallest_caught
from goldens.audit.report import describe_audit
from goldens.harness.cases.classes import declared_by
from goldens.verbs.check import check_lane
from suite.unit.support.cases import golden_of
from suite.unit.support.folders import small_case, small_net
from suite.unit.support.review import BF16, FP32, FP64, Lambda, ProjectTest, command, small_golden


def audited(model, lanes=(FP32,), **options):
    case = small_case(model, dtypes=[lane.dtype for lane in lanes], **options)
    return audit(case, golden_of(case), lanes)


def branches(gate):
    return Lambda(
        lambda m, x: m.main(x) + gate * m.side(x), main=nn.Linear(8, 8), side=nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    )


class UnreachedModules(unittest.TestCase):
    def test_a_dead_branch_is_unreached_and_its_healthy_twin_is_not(self):
        dead = audited(lambda: branches(0))
        self.assertEqual(set(dead.unreached), {"side", "side.0", "side.1"})
        self.assertIn("UNREACHED side.0: it is called", describe_audit(dead))
        self.assertEqual(audited(lambda: branches(1)).unreached, {})

    def test_unused_experts_and_modules_never_called_are_unreached(self):
        def route(m, x):
            return torch.cat([m.experts[0](x), m.experts[1](x[:0])])

        def model():
            return Lambda(route, experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), spare=nn.BatchNorm1d(8))

        found = audited(model, train=True)
        self.assertEqual(set(found.unreached), {"experts.1", "experts.2", "spare"})
        self.assertIn("never called", found.unreached["experts.2"])

    def test_an_unused_expert_in_a_stacked_weight_is_unreached(self):
        def model(used):
            stack = Lambda(lambda m, x: (x @ m.up[used]).sum(0), up=nn.Parameter(torch.ones(3, 8, 8)))
            return lambda: nn.Sequential(OrderedDict(experts=stack))

        self.assertEqual(list(audited(model([0, 2])).unreached), ["experts[1]"])
        self.assertEqual(audited(model([0, 1, 2])).unreached, {})

    def test_a_dropout_that_only_lends_its_rate_is_not_unreached(self):
        found = audited(lambda: Lambda(lambda m, x: nn.functional.dropout(x, m.drop.p), drop=nn.Dropout()))
        self.assertEqual((found.unreached, list(found.unknown)), ({}, ["drop"]))

    def test_containers_and_borrowed_weights_are_seen(self):
        def model():
            return Lambda(
                lambda m, x: m.layers[0](x, x, x)[0] * m.gains[0],
                layers=nn.ModuleList([nn.MultiheadAttention(8, 2)]),
                gains=nn.ParameterList([nn.Parameter(torch.ones(8))]),
                none=nn.ModuleList(),
            )

        found = audited(model)
        self.assertEqual(found.unreached, {})
        self.assertLess(found.caught["cpu fp32"]["layers.0.out_proj"]["weights"], 1e-4)

    def test_an_output_that_is_normalised_is_seen(self):
        found = audited(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps=1e-20)), gradients="none")
        self.assertEqual(found.unreached, {})
        self.assertEqual(found.caught["cpu fp32"]["0"], {"output": 1.0, "rounding": "fp16"})

    def test_outputs_that_no_scale_changes_are_seen(self):
        def model():
            return Lambda(
                lambda m, x: (x + m.zeros(x)).softmax(-1)[:, m.best(x)],
                zeros=Lambda(lambda m, x: torch.zeros_like(x)),
                best=Lambda(lambda m, x: x.argmax(-1)),
            )

        self.assertEqual(audited(model).unreached, {})

    @unittest.skipUnless(hasattr(torch.jit, "script"), "this torch has no TorchScript")
    def test_modules_that_bear_no_hook_are_not_called_unreached(self):
        def model():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return nn.Sequential(torch.jit.script(nn.Linear(8, 8)), torch.jit.script(nn.Tanh()))

        found = audited(model)
        self.assertEqual((found.unreached, list(found.unknown)), ({}, ["1"]))

    def test_a_module_whose_output_must_alias_its_input_does_not_seem_to_catch_everything(self):
        def double_through_alias(m, x):
            m.same(x).mul_(2)
            return x

        found = audited(lambda: Lambda(double_through_alias, same=nn.Identity()))
        self.assertEqual((found.caught["cpu fp32"]["same"], list(found.unknown)), ({}, ["same"]))


class Sizes(unittest.TestCase):
    def test_the_reported_fault_fails_a_real_check_and_a_tenth_of_it_passes(self):
        case, golden = small_case(), small_golden()
        found = audit(case, golden, [FP64, FP32])

        def passes(lane, size):
            def model():
                net = small_net()
                net[2].register_forward_hook(lambda module, args, output: output * (1 - size))
                return net

            return check_lane(small_case(model), golden, lane).ok

        for lane in (FP64, FP32):
            row = found.caught[str(lane)]["2"]
            self.assertEqual((passes(lane, row["output"]), passes(lane, row["output"] / 10)), (False, True))
            self.assertEqual(row["rounding"], "fp16")

    def test_a_wider_tolerance_shows_as_a_larger_fault(self):
        row = audited(lambda: nn.Linear(8, 8), widen={"*grad*": 1e4}).caught["cpu fp32"][""]
        self.assertGreater(row["gradient"], 300 * row["output"])

    def test_search_finds_the_threshold_from_any_guess(self):
        rng = random.Random(0)
        for _ in range(300):
            threshold, guess, runs = 10 ** rng.uniform(-15, 0.5), rng.choice(SIZES), []
            linear = rng.random() < 0.5

            def excess(size, threshold=threshold, linear=linear, runs=runs):
                runs.append(size)
                return max(0.1, size / threshold) if linear else math.inf if size > threshold else 0.1

            self.assertEqual(smallest_caught(excess, guess, 0.1), next((s for s in SIZES if s > threshold), None))
            self.assertLessEqual(len(runs), 4 if linear else 9)


class Subjects(unittest.TestCase):
    def test_a_plain_function(self):
        found = audited(lambda: torch.tanh, lanes=(FP32, BF16))
        self.assertEqual(found.unreached, {})
        self.assertLess(found.caught["cpu fp32"][""]["gradient"], 1e-5)
        self.assertEqual(set(found.caught["cpu bf16"][""]), {"output", "gradient"})

    def test_a_function_that_returns_no_tensor_is_not_called_unreached(self):
        found = audited(lambda: lambda x: x.tanh().tolist(), gradients="none")
        self.assertEqual((found.unreached, list(found.unknown)), ({}, [""]))

    def test_with_a_reference_the_faults_go_into_the_model(self):
        def model():
            return Lambda(lambda m, x: m.fused(x), fused=nn.Linear(8, 8), spare=nn.Tanh())

        found = audited(model, reference=lambda: nn.Linear(8, 8))
        self.assertEqual(set(found.unreached), {"spare"})

    def test_training_with_dropout(self):
        found = audited(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)), train=True)
        self.assertEqual(found.unreached, {})
        self.assertGreater(found.caught["cpu fp32"]["2"]["output"], 1e-8)  # Another mask would fail at any size.

    def test_a_failing_case_is_refused(self):
        for case, cause in (
            (small_case(lambda: small_net(eps=0.1)), "the math changed in module 1"),
            (small_case(widen={"output": 2}), "option widen"),
        ):
            with self.assertRaisesRegex(GoldenError, f"(?s)cannot be audited in cpu fp32.*{cause}"):
                audit(case, small_golden(), [FP32])

    def test_a_held_model_is_left_as_it_was(self):
        held = Lambda(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2))
        x = torch.randn(4, 8)
        before = held(x)
        audited(lambda: held, weights="keep")
        self.assertTrue(torch.equal(held(x), before))
        self.assertFalse(any(module._forward_hooks or module._forward_pre_hooks for module in held.modules()))


CASES = """
import torch, goldens, goldens.pipelines

class Data(goldens.pipelines.DatasetCase):
    def dataset(self):
        return [torch.ones(2)] * 3

class Net(goldens.GoldenCase, dtypes=[torch.float32, torch.bfloat16], variants={"dead": 0, "healthy": 1}):
    def model(self):
        net = torch.nn.Sequential(torch.nn.Linear(8, 8))
        if not self.variant:
            net[0].spare = torch.nn.Linear(8, 8)
        return net

    def inputs(self):
        return torch.randn(4, 8)
"""


def cases_in(file):
    """Saves the process that `goldens record` would start."""
    spec = importlib.util.spec_from_file_location("audited_cases", file)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules[spec.name]
    return declared_by(module.Net) + declared_by(module.Data)


class Command(ProjectTest):
    def test_an_unreached_module_exits_1(self):
        (self.folder / "test_net.py").write_text(CASES)
        for found in cases_in(self.folder / "test_net.py"):
            record(found.case, found.path)
        status, out, _ = command("audit", "--dtype", "fp32")
        self.assertEqual(status, 1)
        self.assertIn("Net.dead: 3 modules, 1 unreached", out)
        self.assertIn("UNREACHED module 0.spare", out)
        self.assertIn("Net.healthy: 2 modules, none unreached", out)
        self.assertNotIn("cpu bf16", out)
        self.assertIn("skipped 1 audit of Data", out)
        self.assertIn("2 cases audited, 1 unreached module", out)
