"""A port's bug is placed at its first wrong tensor, and named where the values prove it."""

import unittest

import torch
from torch import nn

import goldens
from suite.unit.foreign.support import net_case, noise_like, only, port, wrong_names


class Bugs(unittest.TestCase):
    def setUp(self):
        self.case = net_case()
        self.given = goldens.dump(self.case)

    def compared(self, dtype=torch.float32, **faults):
        return goldens.compare(self.case, dict(sorted(port(self.given, dtype, **faults).items())))

    def test_two_bugs_show_in_one_run_and_flood_nothing(self):
        for dtype in (torch.float32, torch.bfloat16):
            result = self.compared(dtype, n0=lambda n: n + 0.2 * n.square(), m1=lambda m: m.clamp(max=0.2))
            self.assertEqual(wrong_names(result), ["n0", "m1"], str(result))
            self.assertEqual((result.ok, result.culprit, result.verdict), (False, "blocks.0.norm", "math"))

    def test_a_tensor_that_is_like_nothing_still_takes_the_blame(self):
        for name in ("tokens", "q0", "c0", "mid0", "h1", "z"):
            with self.subTest(name):
                result = self.compared(**{name: noise_like})
                self.assertEqual((wrong_names(result), result.unpaired), ([name], []), str(result))

    def test_a_bug_of_a_few_epsilons_is_found(self):
        result = self.compared(h0=lambda h: h * (1 + 5e-6))
        self.assertEqual(wrong_names(result), ["h0"], str(result))

    def test_the_culprit_holds_the_whole_segment(self):
        saved = port(self.given, h0=torch.tanh)
        self.assertEqual(goldens.compare(self.case, only(saved, "mid0", "m0", "z")).culprit, "blocks.0.mlp")
        self.assertEqual(goldens.compare(self.case, only(saved, "z")).culprit, "")

    def test_mistakes_are_named(self):
        name = "weight blocks.1.out.weight"
        ports = {
            ("a1", "weight is transposed"): port(self.given | {name: self.given[name].T}),
            ("m0", "constant factor of -0.5"): port(self.given, m0=lambda m: m * -0.5),
            ("q0", "interleaved"): port(self.given, interleaved=True),
            ("a0", "shifted by one position"): port(self.given, a0=lambda a: a.roll(1, 0)),
        }
        for (first, words), saved in ports.items():
            with self.subTest(words):
                result = goldens.compare(self.case, saved)
                self.assertEqual(result.first_wrong, first, str(result))
                self.assertIn(words, result.wrong[0].mistake or "", str(result))

    def test_a_narrow_cast_looks_like_rounding(self):
        result = self.compared(h0=lambda h: h.half().float())
        self.assertEqual((wrong_names(result), result.verdict), (["h0"], "precision"))
        self.assertIn("looks like rounding", str(result))

    def test_the_first_nan_is_the_first_wrong_tensor(self):
        for fault in (lambda h: h.where(h < 0.5, torch.nan), lambda h: h * torch.nan):
            result = goldens.compare(self.case, port(self.given, h0=fault))
            self.assertEqual(result.first_wrong, "h0", str(result))
            self.assertIn("NaN", result.wrong[0].remark)

    def test_a_wrong_output_is_never_green(self):
        saved = port(self.given)
        right = saved.pop("z")
        for name in ("output", "z"):
            for wrong in (noise_like(right), right * torch.nan, right * 0, right[1:], right.softmax(-1)):
                for others in (saved, {}) if name == "output" else (saved,):
                    self.assertEqual(goldens.compare(self.case, others | {name: wrong}).first_wrong, name)

    def test_a_port_that_leaves_out_its_last_step_is_wrong(self):
        case = goldens.Case("Two", lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), lambda: torch.randn(8, 8))
        x, weight, bias = goldens.dump(case).values()
        y = x @ weight.T + bias
        self.assertEqual(goldens.compare(case, {"logits": y}).first_wrong, "logits")
        self.assertIn("taken for the model's output", str(goldens.compare(case, {"a": y})))
        self.assertEqual(goldens.compare(case, {"a": y, "b": y}).first_wrong, "b")
        self.assertEqual(goldens.compare(case, {"a": x, "b": y}).first_wrong, "b")
        longer = goldens.Case("Three", lambda: nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Tanh()), case.inputs)
        first = torch.tensor(x).tanh()
        self.assertEqual(goldens.compare(longer, {"a": first, "b": first.sigmoid()}).first_wrong, "b")
        self.assertIn("transposed", goldens.compare(case, {"b": torch.tensor(y).tanh().T}).wrong[0].mistake)

    def test_one_right_output_does_not_excuse_another(self):
        case = net_case(outputs=lambda logits, _: {"logits": logits, "chances": logits.softmax(-1)})
        z = port(self.given)["z"]
        for name, wrong in (("a", z + 1), ("a", noise_like(z)), ("output", noise_like(z))):
            self.assertEqual(goldens.compare(case, {name: wrong, "b": z.softmax(-1)}).first_wrong, name)

    def test_integer_outputs_must_be_equal(self):
        case = net_case(outputs=lambda logits, _: logits.argmax(-1))
        saved = port(self.given)
        chosen = saved["z"].argmax(-1).int()
        self.assertTrue(goldens.compare(case, saved | {"ids": chosen}).output_judged)
        self.assertTrue(goldens.compare(case, {"ids": chosen}).ok)
        chosen[2, 1] += 1
        for tensors in (saved | {"ids": chosen}, {"ids": chosen}):
            self.assertEqual(wrong_names(goldens.compare(case, tensors)), ["ids"])


class Gradients(unittest.TestCase):
    def saved(self, case, dtype=torch.float32, **faults):
        given = {name: torch.tensor(array) for name, array in goldens.dump(case, upstream=True).items()}
        weights = {name: t.requires_grad_() for name, t in given.items() if name.startswith("weight")}
        saved = port(given, dtype, **faults)
        z = saved["z"].transpose(0, 1)
        loss = z.float().square().mean() if case.loss else (z * given["upstream"]).sum()
        *gradients, of_x = torch.autograd.grad(loss, [*weights.values(), saved["x0"]])
        found = {f"d/{name.split()[1]}": g.t().to(dtype) for name, g in zip(weights, gradients, strict=True)}
        return only(saved, "x0", "z") | found | {"d/x0": of_x}

    def test_right_gradients_pass(self):
        for case, dtype in (
            (net_case(), torch.float32),
            (net_case(loss=lambda z, _: z.square().mean()), torch.bfloat16),
        ):
            result = goldens.compare(case, self.saved(case, dtype))
            self.assertEqual((result.ok, result.unpaired), (True, []), str(result))

    def test_a_wrong_backward_pass_is_found(self):
        case = net_case()
        result = goldens.compare(case, self.saved(case, h0=lambda h: h / 2 + h.detach() / 2))
        self.assertIn(result.first_wrong, ("d/blocks.0.mlp.0.weight", "d/blocks.0.mlp.0.bias"), str(result))
        self.assertEqual(result.culprit, "blocks.0.mlp.0")

    def test_a_gradient_that_is_like_nothing_is_found(self):
        case = net_case()
        saved = self.saved(case)
        saved["d/head.weight"] = noise_like(saved["d/head.weight"])
        self.assertEqual(wrong_names(goldens.compare(case, saved)), ["d/head.weight"])
