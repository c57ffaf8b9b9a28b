"""What a lane checks after its main run: the path under no_grad, rounded tables, and writes to inputs."""

import warnings

import torch
from torch import nn

import goldens
from goldens import GoldenError
from suite.unit.support.cases import CoreTest, Wired, applied, lossy
from suite.unit.support.folders import small_case

EVERY_DTYPE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def with_fast_path(fast, **options):
    def build():
        switch = Wired(lambda m, x: x.tanh() if torch.is_grad_enabled() else fast(x))
        return nn.Sequential(nn.Linear(8, 32), switch, nn.Linear(32, 8))

    return small_case(build, lambda: torch.randn(16, 8), **options)


def padded_encoder(eps=1e-5):
    def build():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, layer_norm_eps=eps)
        return nn.TransformerEncoder(layer, 2)

    def inputs():
        return {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}

    return small_case(build, inputs)


class UnderNoGrad(CoreTest):
    def test_a_wrong_fast_path_is_placed_and_can_be_recorded(self):
        self.assertEqual(self.record(with_fast_path(torch.tanh), None).of_kind("no_grad"), {})
        self.passes(with_fast_path(lambda x: (x.float() * 2).sigmoid().mul(2).sub(1).to(x.dtype)), EVERY_DTYPE)
        result = self.verdict("math", with_fast_path(torch.sin))
        self.assertEqual((result.culprit, result.operation), ("1", "sin"))
        self.assertIn("only under torch.no_grad()", str(result))
        self.record(with_fast_path(torch.sin), None)
        self.passes(with_fast_path(torch.sin), EVERY_DTYPE)
        self.verdict("math", with_fast_path(torch.tanh))

    def test_its_half_precision_is_judged_step_by_step(self):
        self.record(with_fast_path(torch.tanh), None)
        wrong = with_fast_path(lambda x: x.tanh() * (1.003 if x.dtype is torch.float16 else 1))
        self.assertEqual(self.verdict("precision", wrong, torch.float16).culprit, "1")
        self.assertRaisesRegex(GoldenError, "fp16 lost accuracy", self.record, wrong, None)

    def test_a_padded_encoder_has_a_truth_of_its_own(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Nested tensors are a prototype.
            golden = self.record(padded_encoder(), None)
            self.assertEqual(golden.tensors["no_grad"].values[1, 3:].tolist(), [[0] * 8] * 2)
            self.passes(padded_encoder(), EVERY_DTYPE)
            self.record(padded_encoder(), None)
            self.assertEqual(self.recording.status, "unchanged")
            calibrated = self.record(padded_encoder(), None, calibrate="cpu")
            self.assertLess(calibrated.tolerances["cpu fp32"]["no_grad"].distance, 1e-3)

    def test_a_reference_is_the_truth_for_both_paths(self):
        reference = with_fast_path(torch.tanh).model
        self.record(with_fast_path(torch.sin, reference=reference))
        self.assertTrue(self.recording.failing)
        plain = with_fast_path(torch.tanh, reference=with_fast_path(torch.sin).model)
        self.record(plain, force=True)
        self.passes(plain)

    def test_a_model_that_needs_gradients_is_excused_only_if_it_did_at_recording(self):
        slope = applied(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0])
        self.record(applied(torch.cos))
        self.assertRaisesRegex(GoldenError, "only under torch.no_grad", goldens.check, slope, self.path)
        self.record(slope)
        self.assertIn("not checked: fp32 under no_grad", str(self.recording))
        self.passes(slope)


def with_table(table, cached=True, **options):
    def build():
        buffers = {"table": nn.Buffer(table(), persistent=False)} if cached else {}
        return Wired(
            lambda m, x: m.layer(x) * getattr(m, "table", table()).log().to(x.dtype), layer=nn.Linear(8, 8), **buffers
        )

    return small_case(build, **options)


class RoundedTables(CoreTest):
    def test_caching_a_table_fails_only_if_half_precision_cannot_hold_it(self):
        for table, verdicts in (
            (lambda: torch.linspace(2, 9, 8), ("ok", "ok")),
            (lambda: torch.linspace(2, 9e4, 8), ("precision", "ok")),
            (lambda: torch.linspace(1.001, 1.003, 8), ("precision", "precision")),
        ):
            self.record(with_table(table, cached=False), None, force=True)
            for dtype, verdict in zip((torch.float16, torch.bfloat16), verdicts, strict=True):
                result = self.verdict(verdict, with_table(table), dtype)
                self.assertEqual("rounded the non-persistent buffer table" in str(result), not result.ok)

    def test_recording_refuses_an_overflow_unless_cast_keeps_the_table_wide(self):
        def table():
            return torch.linspace(2, 9e4, 8)

        self.assertRaisesRegex(GoldenError, "fp16 lane overflows.*buffer table", self.record, with_table(table), None)
        deployed = with_table(table, cast=lambda key, dtype: torch.float32 if key == "buffer table" else dtype)
        self.record(deployed, None)
        self.passes(deployed, EVERY_DTYPE)

    def test_a_table_that_was_already_too_coarse_is_named_and_passes(self):
        case = with_table(lambda: torch.linspace(1.001, 1.003, 8))
        self.record(case, None)
        self.assertIn("not checked: bf16 accuracy with rounded tables", str(self.recording))
        self.passes(case, EVERY_DTYPE)


class InputWrites(CoreTest):
    def test_a_new_write_fails_on_its_line_until_it_is_recorded(self):
        def case(double):
            return small_case(lambda: lambda x: double(x).sin())

        self.record(case(lambda x: x * 2))
        for write in (lambda x: x.mul_(2), lambda x: (x * 2, x.data.zero_())[0]):
            result = self.verdict("structure", case(write))
            self.assertIn("now writes to input 0", str(result))
            self.assertIn("test_further_runs.py", result.location)
        self.assertEqual(self.record(case(lambda x: x.mul_(2))).writes, ["0"])
        self.passes(case(lambda x: x.mul_(2)))
        self.passes(case(lambda x: x * 2))

    def test_nan_in_an_input_is_no_write(self):
        case = small_case(lambda: torch.nan_to_num, lambda: torch.tensor([1.5, torch.nan]))
        self.assertEqual(self.record(case).writes, [])

    def test_lost_precision_is_still_named_first(self):
        self.record(small_case(lambda: torch.sin))
        self.verdict("precision", small_case(lambda: lambda x: lossy(x.sin_())))
