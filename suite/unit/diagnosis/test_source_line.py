"""A failure names its source line. Each faulty line below ends with a comment that names it."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from goldens.judge.checked import FAILED, Checked
from goldens.numerics.fingerprint import are_known, distinct, fingerprint
from goldens.report.data import as_json
from goldens.report.html import render_html
from suite.unit.support.cases import CoreTest, applied
from suite.unit.support.folders import WIDE, small_case, small_net
from suite.unit.support.review import Lambda

LINES = Path(__file__).read_text().splitlines()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bug):
        ctx.bug = bug
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        slope = ctx.saved_tensors[0] * (3 if ctx.bug == "function" else 2)  # function
        if ctx.bug == "fp8" and gradient.dtype == torch.float16:
            gradient = gradient.to(torch.float8_e5m2).half()  # fp8
        return gradient * slope, None


class Long(nn.Module):
    """One long forward pass with a choice of bugs, and of a harmless rewrite."""

    def __init__(self, bug=None, rewritten=False):
        super().__init__()
        self.bug, self.rewritten = bug, rewritten
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("table", torch.arange(8.0) / (9 if bug == "table" else 8), persistent=False)

    def forward(self, x):
        bug, narrow = self.bug, x.dtype != torch.float64
        mask = torch.ones(8, 8).tril(1 if bug == "mask" else 0)  # mask
        x = self.first(x) + self.table
        x = 2 * torch.sigmoid(2 * x) - 1 if self.rewritten else x.tanh()
        x = x * (0.50001 if bug == "scale" else 0.5)  # scale
        scores = x @ (x if bug == "transpose" else x.T)  # transpose
        weights = scores.masked_fill(mask == 0, -1e4).softmax(-1)
        weights = weights.detach() if bug == "detach" else weights  # detach
        x = Square.apply(x + weights @ x, bug)
        x[:, :2] += 2 if bug == "in place" else 1  # in place
        x = x.bfloat16().to(x.dtype) if bug == "cast" else x  # cast
        x = x * 60000 / 60000 if bug == "overflow" else x  # overflow
        x = x + 0.25 if bug == "branch" and narrow else x  # branch
        with torch.set_grad_enabled(bug != "no_grad"):
            norm = x.norm(dim=-1, keepdim=True)  # no_grad
        x = x * norm.reciprocal() if self.rewritten else x / norm
        x = x.detach() if bug == "lost" else x  # lost
        return self.last(x)


def long_case(*arguments, wrap=lambda model: model):
    return small_case(lambda: wrap(Long(*arguments)), lambda: torch.randn(8, 8))


class LineTest(CoreTest):
    def places(self, marker, result):
        self.assertIsNotNone(result.location, str(result))
        file, _, number = result.location.rpartition(":")
        self.assertEqual(Path(file).resolve(), Path(__file__).resolve())
        line = LINES[int(number) - 1].strip()
        self.assertTrue(line.endswith(f"# {marker}"), str(result))
        self.assertIn(line, str(result))
        return result

    def test_each_bug_is_placed_with_and_without_a_rewrite(self):
        self.record(long_case())
        self.passes(long_case(None, True))
        operations = {"mask": "tril", "scale": "mul", "transpose": "mm", "in place": "add", "function": "mul"}
        operations |= {"detach": "detach", "no_grad": "linalg_vector_norm"}
        for bug, operation in operations.items():
            for rewritten in (False, True):
                with self.subTest(bug, rewritten=rewritten):
                    result = self.places(bug, self.verdict("math", long_case(bug, rewritten)))
                    self.assertEqual((result.operation, result.culprit), (operation, ""))
        self.places("lost", self.verdict("structure", long_case("lost")))
        self.assertNotIn("nearby line", str(self.verdict("math", long_case("scale"))))
        self.assertIn("nearby line", str(self.verdict("math", long_case("scale", True))))

    def test_lost_precision_is_placed(self):
        self.record(long_case(), [*WIDE, torch.float16])
        for bug, dtype, operation in (
            ("cast", torch.float32, "cast to bfloat16"),
            ("cast", torch.float16, "cast to bfloat16"),
            ("fp8", torch.float16, "cast to float8_e5m2"),
            ("overflow", torch.float16, "mul"),
            ("branch", torch.float16, "add"),
        ):
            with self.subTest(bug, dtype=dtype):
                result = self.places(bug, self.verdict("precision", long_case(bug), dtype))
                self.assertEqual(result.operation, operation)

    def test_a_buffer_that_was_built_wrong_gets_no_line(self):
        self.record(long_case())
        result = self.verdict("math", long_case("table"))
        self.assertIsNone(result.location)
        self.assertIn("buffer table has other values", str(result))

    def test_checkpointing_keeps_the_line(self):
        for reentrant in (False, True):
            case = partial(long_case, wrap=lambda model, r=reentrant: partial(checkpoint, model, use_reentrant=r))
            self.record(case(), force=True)
            for bug in ("scale", "function"):
                self.places(bug, self.verdict("math", case(bug)))

    def test_a_built_in_backward_pass_is_placed_at_its_forward_line(self):
        def skewed(x):
            still = x.detach()
            return still + (x - still) * 1.5  # skewed

        self.record(applied(lambda x: x.detach() + (x - x.detach())))
        self.assertEqual(self.places("skewed", self.verdict("math", applied(skewed))).operation, "backward of mul")

    def test_a_wrong_wire_that_leaves_a_weight_unused(self):
        class Wired(nn.Sequential):
            def forward(self, x):
                normed = self[0](x)
                return self[1](normed if len(self) == 2 else x)  # wire

        self.record(small_case(lambda: Wired(nn.LayerNorm(8), nn.Linear(8, 8))))
        wrong = small_case(lambda: Wired(nn.LayerNorm(8), nn.Linear(8, 8), nn.Identity()))
        self.places("wire", self.verdict("math", wrong))

    def test_a_wrong_argument_is_placed_where_it_is_passed(self):
        class Passing(nn.Sequential):
            def forward(self, x):
                bent = x.sin()
                return self[0](bent if len(self) == 1 else x) + bent  # passed

        def net(*extra):
            return small_case(lambda: Passing(Lambda(lambda self, x: x.flatten().exp().view_as(x)), *extra))

        self.record(net())
        result = self.places("passed", self.verdict("math", net(nn.Identity())))
        self.assertEqual((result.culprit, result.operation), ("", "exp"))

    def test_a_rewrite_that_changes_a_trace_is_not_the_culprit(self):
        def net(sign, factor):
            mirrored = Lambda(lambda self, x: sign * self.odd(sign * x), odd=nn.Tanh())
            scaled = Lambda(lambda self, x: x.sin() * factor)  # after
            return small_case(lambda: nn.Sequential(mirrored, scaled))

        self.record(net(1, 2))
        result = self.verdict("math", net(-1, 3))
        self.assertEqual(self.places("after", result).culprit, "1")

    def test_a_model_of_torchs_own_layers_has_an_operation_and_no_line(self):
        self.record(small_case())
        result = self.verdict("math", small_case(partial(small_net, 1e-6)))
        self.assertEqual((result.culprit, result.location, result.operation), ("1", None, "native_layer_norm"))

    def test_a_call_that_repeats_another_is_not_excused(self):
        class Attention(nn.Module):
            def __init__(self, sticks):
                super().__init__()
                self.sticks, self.scale = sticks, 2.0

            def forward(self, x):
                scale = self.scale if self.training else 1.0
                self.scale = scale if self.sticks else self.scale
                return x.sin() * scale

        class Thrice(nn.Sequential):
            def forward(self, x):
                return sum(self[0].train(mode)(x) * weight for mode, weight in ((True, 1), (False, 3), (True, 7)))

        self.record(small_case(lambda: Thrice(Attention(False))))
        result = self.verdict("math", small_case(lambda: Thrice(Attention(True))))
        self.assertEqual(result.culprit, "0")
        self.assertIn("module 0 (call 3)", str(result))

    def test_json_and_html_hold_the_place_and_the_golden_does_not(self):
        self.record(long_case())
        result = self.verdict("math", long_case("scale"))
        checks = [Checked("Small", "cpu fp32", FAILED, str(result), result)]
        row = json.loads(as_json(checks))["checks"][0]["result"]
        fields = [row[name] for name in ("location", "operation", "location_is_certain", "step", "stage")]
        self.assertEqual(fields, [result.location, "mul", True, None, None])
        self.assertIn(f"<code>{result.location}</code>", render_html(checks))
        self.assertNotIn(b"test_locating", self.path.read_bytes())

    def test_the_reason_for_a_missing_lane_is_stored_without_its_place(self):
        def wide_only(x):
            assert x.dtype.itemsize > 2, "too narrow (really)"
            return x.sin()

        golden = self.record(applied(wide_only), None)
        self.assertIn("(test_source_line.py, line ", str(self.recording))
        self.assertIn("too narrow (really)", golden.impossible["fp16"])
        self.assertNotIn(b"test_locating", self.path.read_bytes())

    def test_uninitialised_memory_does_not_reach_the_file(self):
        def filled(x):
            result = torch.empty(4, 8)
            result[:2] = x[:2]
            result[2:] = x[2:] * 2
            return result

        first = self.record(applied(filled)).fingerprints.copy()
        self.path.unlink()
        self.assertGreater(len(first), 10)
        np.testing.assert_array_equal(self.record(applied(filled)).fingerprints, first)


class ElementTest(CoreTest):
    def test_the_worst_element_and_the_rows_that_hold_errors(self):
        def bumped(x):
            bump = torch.zeros(4, 8)
            bump[1:3] = 0.25
            bump[2, 5] = 1
            return x * 0 + 2 + bump + x * 1e-3

        self.record(applied(lambda x: 2 + x * 1e-3))
        result = self.verdict("math", applied(bumped))
        self.assertRegex(
            str(result), r"output: \[2, 5\] is [23]\.\d+, recorded as [12]\.\d+; errors lie only in \[1:3, :\]"
        )
        self.assertEqual(self.verdict("math", applied(lambda x: 2.5 + x * 1e-3)).elements[0].confined, {})

    def test_nan_and_integers(self):
        self.record(applied(lambda x: (x, torch.arange(5))))
        result = self.verdict("math", applied(lambda x: (x, torch.tensor([0, 1, 7, 3, 4]))))
        self.assertIn("[2] is 7, recorded as 2; errors lie only in [2]", str(result))
        result = self.verdict("math", applied(lambda x: (x.index_fill(1, torch.tensor(3), torch.nan), torch.arange(5))))
        self.assertIn("errors lie only in [:, 3]", str(result))
        row = json.loads(as_json([Checked("", "", FAILED, "", result)]))["checks"][0]["result"]["tensors"][0]
        self.assertEqual((row["worst"]["found"], row["worst"]["confined"]), ("nan", [None, [3]]))


class FingerprintTest(CoreTest):
    def test_rounding_keeps_a_fingerprint_and_any_real_change_moves_it(self):
        random = torch.Generator().manual_seed(0)
        for size in (3, 50, 70_000):
            for scale in (1e-12, 1.0, 1e6):
                x = torch.randn(size, generator=random, dtype=torch.float64) * scale
                noise = torch.randn(size, generator=random, dtype=torch.float64)
                variants = [x * (1 + 1e-14 * noise), x[:, None], x * (1 + 1e-7 * noise), x.flip(0), -x, x * 0]
                known = are_known(np.array(list(map(fingerprint, variants))), distinct(np.array([fingerprint(x)])))
                self.assertEqual(known.tolist(), [True, True, False, False, False, False], (size, scale))

    def test_every_layout_and_dtype_of_the_same_values_agrees(self):
        x = torch.randn(30, 7, generator=torch.Generator().manual_seed(0))
        forms = [x.double(), x.double().T.contiguous().T, x.double().requires_grad_()]
        self.assertTrue(are_known(np.array(list(map(fingerprint, forms))), np.array([fingerprint(x)])).all())

    def test_a_mask_does_not_drown_the_other_elements(self):
        def masked(value, mask):
            return fingerprint(torch.tensor([value, 2.0, mask], dtype=torch.float64))

        self.assertEqual(masked(1.0, -torch.inf), masked(1.0, torch.finfo(torch.float32).min))
        for mask in (-1e4, -1e9, -torch.inf):
            self.assertFalse(are_known(np.array([masked(1 + 1e-7, mask)]), np.array([masked(1.0, mask)])).any())

    def test_the_stored_form_never_changes(self):
        self.assertAlmostEqual(fingerprint(torch.arange(40.0).reshape(5, 8) / 7), 193.07463620674446, places=10)
