"""Ports that are right raise no alarm, whatever they save."""

import unittest

import numpy as np
import torch
from torch import nn

import goldens
from suite.unit.foreign.support import TIME, VOCABULARY, net_case, noise_like, only, port


class RightPorts(unittest.TestCase):
    def setUp(self):
        self.case = net_case()
        self.given = goldens.dump(self.case)

    def passed(self, tensors, dtype=None, case=None, unpaired=()):
        result = goldens.compare(case or self.case, tensors, dtype)
        self.assertTrue(result.ok, str(result))
        self.assertEqual((result.first_wrong, result.culprit, result.unpaired), (None, None, list(unpaired)))
        return result

    def test_every_tensor_is_paired_in_every_dtype_and_listed_in_the_models_order(self):
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            with self.subTest(dtype):
                saved = port(self.given, dtype)
                if dtype is torch.float64:  # The port's rotary table is fp32.
                    saved = only(saved, "tokens", "n0")
                result = self.passed(dict(sorted(saved.items())), dtype)
                self.assertEqual([row.name for row in result.rows], list(saved))

    def test_the_output_alone_is_judged_end_to_end(self):
        for dtype in (torch.float32, torch.bfloat16):
            self.assertTrue(self.passed(only(port(self.given, dtype), "z")).output_judged)

    def test_a_result_says_that_the_output_was_not_among_the_tensors(self):
        result = self.passed(only(port(self.given), "tokens", "x0"))
        self.assertFalse(result.output_judged)
        self.assertIn("final output is not among them", str(result))

    def test_an_output_is_judged_though_the_last_operation_changes_nothing(self):
        case = net_case(outputs=lambda logits, _: logits + torch.zeros(VOCABULARY))
        self.assertTrue(self.passed(port(self.given), case=case).output_judged)

    def test_an_output_of_zeros_passes_in_every_dtype_and_only_as_zeros(self):
        case = goldens.Case("Dead", lambda: lambda x: (x.tanh(), (-x.abs()).relu()), lambda: torch.randn(4, 8))
        for dtype in (torch.float64, torch.float32, torch.float16):
            x = torch.from_numpy(goldens.dump(case)["input 0"]).to(dtype)
            for factor in (0, 1e-3):
                result = goldens.compare(case, {"output 0": x.tanh(), "output 1": factor * x.abs()}, dtype=dtype)
                self.assertEqual(result.ok, not factor, result)

    def test_a_half_run_may_be_saved_as_fp32(self):
        self.passed({name: t.float().numpy() for name, t in port(self.given, torch.bfloat16).items()}, torch.bfloat16)

    def test_a_port_that_numpy_widened_passes_as_fp32(self):
        self.passed(only(port(self.given, torch.float64), "tokens", "n0"), torch.float32)

    def test_masks_may_be_any_huge_number_but_must_be_there(self):
        case = goldens.Case(
            "Mask", lambda: lambda x: x.sin() - 1e9 * torch.ones(8, 8).triu(1), lambda: torch.randn(8, 8)
        )
        scores, hidden = np.sin(goldens.dump(case)["input 0"]), np.triu(np.ones((8, 8), bool), 1)
        for entry in (-1e4, -np.inf):
            self.passed({"output": np.where(hidden, np.float32(entry), scores)}, case=case)
        self.assertFalse(goldens.compare(case, {"output": scores}).ok)

    def test_a_batch_of_one_may_be_dropped(self):
        case = net_case(lambda: torch.randint(VOCABULARY, (1, TIME)))
        self.passed({name: t.squeeze() for name, t in port(goldens.dump(case)).items()}, case=case)

    def test_twins_and_the_dump_itself_may_be_among_the_tensors(self):
        saved = port(self.given)
        result = self.passed(saved | self.given | {"again": saved["x0"].permute(2, 1, 0), "ids": self.given["input 0"]})
        self.assertEqual(len(result.rows), len(saved) + 1)

    def test_values_that_torch_never_holds_are_listed(self):
        for dtype in (torch.float32, torch.bfloat16):
            saved = port(self.given, dtype)
            scores = saved["q0"] @ saved["k0"].mT
            extra = {
                "unscaled": scores,
                "unnormalised": (scores / 8**0.5).exp(),
                "centred": saved["x0"] - saved["x0"].mean(-1, keepdim=True),
                "no bias": saved["h1"] @ torch.as_tensor(self.given["weight blocks.1.mlp.2.weight"]).to(dtype).T,
                "junk": noise_like(saved["x0"]),
            }
            result = goldens.compare(self.case, only(saved, "tokens", "a0", "x0", "h1", "x1", "z") | extra)
            self.assertTrue(result.ok, str(result))
            self.assertLessEqual(set(extra) - {"centred"}, set(result.unpaired))

    def test_padded_positions_may_hold_anything(self):
        mask = torch.tensor([[1] * TIME, [1] * (TIME - 2) + [0] * 2])
        case = net_case(lambda: (torch.randint(VOCABULARY, mask.shape), mask))
        faults = {
            "x0": lambda x: x * mask.T[..., None],
            "z": lambda z: z.masked_fill(mask.T[..., None] == 0, torch.nan),
        }
        self.assertIn("padding", str(self.passed(port(goldens.dump(case), **faults), case=case)))
        wrong = port(goldens.dump(case), **faults, m1=lambda m: m * 1.01)
        self.assertEqual(goldens.compare(case, wrong).first_wrong, "m1")

    def test_channels_may_come_last(self):
        def net():
            return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

        case = goldens.Case("Conv", net, lambda: torch.randn(2, 4, 4, 4))
        given = {name.split()[1]: array for name, array in goldens.dump(case).items()}
        conv = given["0"].transpose(0, 2, 3, 1) @ given["0.weight"][:, :, 0, 0].T + given["0.bias"]
        normed = (conv - given["1.running_mean"]) / np.sqrt(given["1.running_var"] + np.float32(1e-5))
        normed = normed * given["1.weight"] + given["1.bias"]
        result = self.passed({"a": conv, "b": normed, "c": normed.clip(0)}, case=case)
        self.assertEqual([row.module for row in result.rows], ["0", "1", "2"])

    def test_a_function_with_bf16_weights_is_dumped_exactly(self):
        layer = nn.Linear(8, 20).bfloat16()
        case = goldens.Case(
            "F", lambda: lambda x: layer(x).tanh(), lambda: torch.randn(5, 8).bfloat16(), weights="keep"
        )
        x, weight, bias = goldens.dump(case).values()
        self.assertTrue(torch.equal(torch.from_numpy(weight), layer.weight.float()))
        self.passed({"y": np.tanh(x @ weight.T + bias)}, case=case)
        self.assertEqual(layer.weight.dtype, torch.bfloat16)
