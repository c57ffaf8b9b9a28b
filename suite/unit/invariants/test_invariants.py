"""Each invariant passes right models, and names the module and the line of a leak."""

import linecache
import unittest
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

import goldens
from goldens.invariants import BatchIndependent, Causal, IgnoresPadding, Invariant
from suite.unit.support.cases import Wired


class Attention(nn.Module):
    def __init__(self, causal=True, masked=True):
        super().__init__()
        self.qkv, self.causal, self.masked = nn.Linear(8, 24), causal, masked

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        seen = (mask.bool() if self.masked else torch.ones_like(mask).bool())[:, None, :].expand(-1, x.shape[1], -1)
        scores = (q @ k.mT).masked_fill(~(seen.tril() if self.causal else seen), torch.finfo(x.dtype).min)
        return scores.softmax(-1) @ v


class Experts(nn.Module):
    """Sorts the tokens by expert, so that every position moves on the way."""

    def __init__(self):
        super().__init__()
        self.router, self.up = nn.Linear(8, 3), nn.Linear(8, 8)

    def forward(self, x):
        flat = x.flatten(0, 1)
        order = self.router(flat).argmax(-1).argsort(stable=True)
        return self.up(flat[order])[order.argsort()].view(x.shape)


class Leak(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        x = x.tanh()
        if self.dim is not None:
            x = x + 1e-6 * x.mean(self.dim, keepdim=True)
        return x


class Language(nn.Module):
    def __init__(self, leak=None, **attention):
        super().__init__()
        self.tokens, self.places, self.experts = nn.Embedding(11, 8), nn.Embedding(16, 8), Experts()
        self.attention, self.leak, self.head = Attention(**attention), Leak(leak), nn.Linear(8, 11)

    def forward(self, input_ids, attention_mask, position_ids, labels):
        x = self.experts(self.tokens(input_ids) + self.places(position_ids))
        logits = self.head(self.leak(x + self.attention(x, attention_mask)))
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits, "cache": (x.sum(1), x.flip(1))}


def language(left=False, rows=8, by_position=False, **options):
    """The batch, the time and the width all have 8 places, so that no size tells them apart."""

    def inputs():
        ids, mask = torch.randint(11, (rows, 8)), torch.ones(rows, 8, dtype=torch.long)
        mask[-1, :3] = 0
        mask = mask if left else mask.flip(1)
        named = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        named["labels"] = ids.masked_fill(mask == 0, -100)
        return tuple(named.values()) if by_position else named

    return goldens.Case("Net", lambda: Language(**options), inputs, dtypes=[torch.float32, torch.bfloat16])


def line_of(result):
    file, _, number = result.location.rpartition(":")
    return linecache.getline(file, int(number)).strip()


class Holds(unittest.TestCase):
    def test_a_right_model_passes_with_padding_on_either_side(self):
        for options in ({}, {"left": True}, {"rows": 1}, {"by_position": True, "left": True}):
            for invariant in (Causal(), BatchIndependent(), IgnoresPadding()):
                with self.subTest(invariant, **options):
                    result = invariant.check(language(**options))
                    self.assertTrue(result.ok, str(result))
                    self.assertEqual({finding.key for finding in result.findings}, {"output logits"})
                    self.assertFalse([note for note in result.notes if "not tried" in note])

    def test_time_may_come_first(self):
        recurrent = goldens.Case("Net", lambda: nn.GRU(4, 6), lambda: torch.randn(6, 6, 4))
        self.assertTrue(Causal(dim=0).check(recurrent).ok)
        self.assertTrue(BatchIndependent(dim=1).check(recurrent).ok)
        self.assertFalse(BatchIndependent(dim=0).check(recurrent).ok)

    def test_torchs_own_padding_mask_marks_the_padding(self):
        def inputs():
            return {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}

        case = goldens.Case("Net", lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), inputs, train=True)
        result = IgnoresPadding(mask="src_key_padding_mask").check(case)
        self.assertTrue(result.ok, str(result))
        self.assertIn("dropout would draw other masks", str(result))


def between_layers(wiring, length=6):
    def model():
        return nn.Sequential(nn.Linear(8, 8), Wired(lambda m, x: wiring(x)), nn.Linear(8, 8))

    return goldens.Case("Net", model, lambda: torch.randn(3, length, 8))


class Breaks(unittest.TestCase):
    def test_one_position_that_sees_the_next(self):
        for length, position in ((12, 3), (12, 8), (100, 63)):

            def peek(x, position=position):
                return x + 1e-4 * x.roll(-1, 1) * (torch.arange(x.shape[1]) == position)[:, None]

            self.assertEqual(Causal().check(between_layers(peek, length)).culprit, "1")

    def test_a_leak_between_any_two_neighbours_of_a_long_input(self):
        def leaking_at(place):
            return lambda x: x + (torch.arange(70) == place)[:, None] * x.roll(-1, 1)

        for place in (0, 23, 47, 68):
            case = goldens.Case("Long", lambda place=place: leaking_at(place), lambda: torch.randn(2, 70, 3))
            self.assertIn(f"from position {place + 1} on", str(Causal().check(case)))
            self.assertFalse(Causal(cuts=[10, place + 1]).check(case).ok)
            self.assertTrue(Causal(cuts=[10]).check(case).ok)
        for cuts in ([], [0], [70], [1.5], 8):
            with self.assertRaisesRegex(goldens.GoldenError, "positions from 1 to 69"):
                Causal(cuts=cuts).check(case)

    def test_a_wrong_reshape_is_blamed_and_not_the_next_right_one(self):
        case = between_layers(lambda x: x.transpose(0, 1).reshape(x.shape))
        self.assertEqual(BatchIndependent().check(case).culprit, "1")

    def fails(self, invariant, case, culprit):
        result = invariant.check(case)
        self.assertEqual((result.ok, result.culprit), (False, culprit), str(result))
        self.assertNotIn("goldens record", str(result))
        return result

    def test_a_leak_of_a_millionth_is_placed_on_its_line(self):
        for invariant, dim in ((Causal(), 1), (BatchIndependent(), 0), (IgnoresPadding(), 1)):
            for left in (False, True):
                with self.subTest(invariant, left=left):
                    self.assertIn("x.mean(self.dim", line_of(self.fails(invariant, language(left, leak=dim), "leak")))

    def test_a_mask_that_was_dropped(self):
        self.assertIn("softmax", line_of(self.fails(Causal(), language(causal=False), "attention")))
        self.fails(IgnoresPadding(), language(left=True, masked=False), "attention")

    def test_a_norm_over_the_batch_and_a_batch_of_one(self):
        norm = goldens.Case(
            "Net", lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), lambda: torch.randn(5, 4), True
        )
        self.fails(BatchIndependent(), norm, "1")
        self.fails(BatchIndependent(), language(rows=1, leak=0), "leak")

    def test_a_pooled_output_that_counts_the_padding(self):
        def pooled(count):
            def mean(x, attention_mask):
                return (x * attention_mask[..., None]).sum(1) / count(attention_mask)

            return goldens.Case("Net", lambda: mean, lambda: (torch.randn(2, 4, 4), torch.ones(2, 4)))

        self.assertTrue(IgnoresPadding().check(pooled(lambda mask: mask.sum(1, keepdim=True))).ok)
        self.assertIn("3 more padded places", str(IgnoresPadding().check(pooled(lambda mask: mask.shape[1]))))

    def test_bits_are_told_for_each_lane_and_fail_only_on_request(self):
        def by_batch(module, x):
            y = module.fc(x)
            return y * 0.1 * 3 if len(x) > 1 else y * 0.3

        case = goldens.Case("Net", lambda: Wired(by_batch, fc=nn.Identity()), lambda: torch.randn(4, 64))
        result = BatchIndependent().check(case)
        self.assertEqual((result.ok, result.bits["cpu bf16"]), (True, False))
        strict = self.fails(BatchIndependent(bitwise=True), case, "")
        self.assertEqual((strict.verdict, strict.operation), ("precision", "mul"))
        exact = BatchIndependent(bitwise=True).check(goldens.Case("Net", nn.ReLU, lambda: torch.randn(4, 64)))
        self.assertEqual((exact.ok, set(exact.bits.values())), (True, {True}))

    def test_an_invariant_of_ones_own(self):
        class Mirrors(Invariant):
            def change(self, x):
                return x.flip(-1)

            def expect(self, output):
                return output.flip(-1)

        def net(*layers):
            return goldens.Case(
                "Net", lambda: nn.Sequential(*(each() for each in layers)), lambda: torch.randn(2, 3, 8)
            )

        self.assertTrue(Mirrors().check(net(lambda: nn.Conv1d(3, 3, 1), nn.Tanh)).ok)
        self.fails(Mirrors(), net(nn.Tanh, lambda: nn.Conv1d(3, 3, 3), nn.Tanh), "1")


class Refuses(unittest.TestCase):
    def refuses(self, words, invariant, model, inputs):
        with self.assertRaisesRegex(goldens.GoldenError, words):
            invariant.check(goldens.Case("Net", lambda: model, inputs))

    def test_it_never_passes_for_want_of_anything_to_do(self):
        self.refuses("could change nothing", Causal(), torch.sin, lambda: torch.randn(2, 1))
        self.refuses("could change nothing", Causal(), torch.neg, lambda: torch.ones(2, 4, dtype=torch.long))
        self.refuses("no output to compare", Causal(), lambda x: x.sum(1), lambda: torch.randn(4, 4))
        self.refuses("no output to compare", BatchIndependent(), torch.sum, lambda: torch.randn(4, 4))
        self.refuses("define change", Invariant(), torch.sin, lambda: torch.randn(4))

    def test_it_says_which_argument_to_give(self):
        def two():
            return torch.randn(2, 5), torch.randn(2, 3)

        def model(x, context):
            return x.cumsum(1) + context.sum(1, keepdim=True)

        self.refuses(r"Causal\(input='x'\)", Causal(), model, two)
        self.assertTrue(Causal(input="x").check(goldens.Case("Net", lambda: model, two)).ok)
        self.refuses("dim= or input=", Causal(dim=2), model, two)
        self.refuses("mask= one of 'x', 'context'", IgnoresPadding(), model, two)
        self.refuses("does not mark real places", IgnoresPadding(mask=1), model, two)

    def test_change_may_return_one_object_as_inputs_may(self):
        class IgnoresSign(Invariant):
            def change(self, graph):
                return SimpleNamespace(x=-graph.x)

        case = goldens.Case("Net", lambda: lambda graph: graph.x.cos(), lambda: SimpleNamespace(x=torch.randn(4)))
        self.assertTrue(IgnoresSign().check(case).ok)

    def test_a_part_that_is_named_function_does_not_lend_its_parameters_names(self):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.function = nn.Linear(8, 8)

            def forward(self, x, attention_mask):
                return self.function(x) * attention_mask[..., None]

        case = goldens.Case("Net", Net, lambda: (torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])))
        self.assertTrue(IgnoresPadding().check(case).ok)
