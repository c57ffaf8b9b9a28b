"""By default, what model() loads is kept, and so are frozen tables. The rest is seeded."""

import copy
import functools
import unittest
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from suite.unit.support.cases import CoreTest, Wired
from suite.unit.support.folders import small_case, small_net


def checkpoint(gain=1.0):
    return {"weight": torch.linspace(-1, 1, 64).view(8, 8) * gain, "bias": torch.linspace(0, 1, 8)}


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


def with_table(table):
    return Wired(lambda m, x: m.layer(x * m.table), layer=nn.Linear(8, 8), table=table)


class Loaded(CoreTest):
    def loaders(self, state):
        """Ways of giving a linear layer the values of a checkpoint that model() did not make."""
        file, whole, arrays = (self.folder / name for name in ("state.pt", "whole.pt", "arrays.npz"))

        def loaded(values=state, device="cpu", **options):
            layer = nn.Linear(8, 8, device=device)
            layer.load_state_dict(values, **options)
            return layer

        def copied(assign):
            layer = nn.Linear(8, 8)
            for name, values in np.load(arrays).items():
                assign(layer, name, torch.from_numpy(values))
            return layer

        torch.save(state, file)
        torch.save(loaded(), whole)
        np.savez(arrays, **state)
        cached = functools.cache(loaded)
        return {
            "load_state_dict": loaded,
            "assigned from meta": lambda: loaded(torch.load(file), "meta", assign=True),
            "a pickled module": lambda: torch.load(whole, weights_only=False),
            "copy_": lambda: copied(lambda layer, name, values: getattr(layer, name).data.copy_(values)),
            "new parameters": lambda: copied(lambda layer, name, values: setattr(layer, name, nn.Parameter(values))),
            "cached": cached,
            "a copy of a cached one": lambda: copy.deepcopy(cached()),
            "held": lambda held=loaded(): held,  # noqa: B008
        }

    def test_each_way_of_loading_is_kept_and_a_fresh_head_is_seeded(self):
        def case(way, gain):
            load = self.loaders(checkpoint(gain))[way]
            return small_case(lambda: nn.Sequential(load(), nn.Linear(8, 4)))

        for way in self.loaders(checkpoint()):
            with self.subTest(way):
                golden = self.record(case(way, 1.0), force=True)
                self.assertEqual(golden.rules.kept, {"0.weight", "0.bias"})
                self.assertRegex(
                    str(self.recording), r"(?s)kept 2 weights.*0.weight, 0.bias.*other 2 weights: 1.weight"
                )
                self.passes(case(way, 1.0))
                self.assertIn("0.weight has other values", str(self.verdict("setup", case(way, 1.01))))

    def test_a_checkpoint_that_no_longer_reaches_a_weight_fails(self):
        def case(names, **options):
            def build():
                layer = nn.Linear(8, 8)
                layer.load_state_dict({name: checkpoint()[name] for name in names}, strict=False)
                return layer

            return small_case(build, **options)

        self.record(case(["weight", "bias"]))
        self.assertIn("bias was loaded", str(self.verdict("setup", case(["weight"]))))
        self.assertEqual(self.record(case(["weight", "bias"], weights="seeded"), force=True).rules.kept, set())

    def test_a_fixture_with_random_weights_is_seeded(self):
        def initialised():
            layer = nn.Linear(8, 8)
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
            return layer

        for build in (small_net, initialised):
            for hand_over in (lambda model: model, copy.deepcopy):
                first, second = (functools.partial(hand_over, build()) for _ in range(2))
                self.record(small_case(first), force=True)
                self.assertIn("If they are trained, declare weights='keep'", str(self.recording))
                self.passes(small_case(second))

    def test_a_loaded_padding_row_is_left_alone(self):
        table = torch.linspace(1, 2, 24).view(6, 4)
        build = functools.partial(nn.Embedding.from_pretrained, table, freeze=False, padding_idx=0)
        golden = self.record(small_case(lambda: nn.Sequential(build(), nn.Identity()), lambda: torch.arange(6)))
        self.assertEqual(golden.tensors["output"].values.tolist(), table.tolist())

    @unittest.skipUnless(find_spec("transformers"), "needs transformers")
    def test_from_pretrained_with_a_new_head(self):
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        saved = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
        saved.save_pretrained(self.folder)
        load = functools.partial(transformers.BertForSequenceClassification.from_pretrained, self.folder)
        case = small_case(load, lambda: torch.randint(20, (2, 5)))
        self.record(case, [torch.float32])
        self.assertIn("seeded the other 2 weights: classifier.weight, classifier.bias", str(self.recording))
        self.verdict("ok", case)
        saved.pooler.dense.bias.data[0] = 1
        saved.save_pretrained(self.folder)
        self.verdict("setup", case)


class Tables(CoreTest):
    def test_a_frozen_table_is_kept_however_it_is_made(self):
        def written_over(step):
            table = nn.Linear(8, 1).weight.requires_grad_(False)
            table[:, 0::2], table[:, 1::2] = (torch.arange(4.0) * step).sin(), (torch.arange(4.0) * step).cos()
            return table

        ways = [
            lambda step: frozen((torch.arange(8.0) * step).cos()),
            lambda step: frozen(torch.full([8], step)),
            lambda step: frozen(torch.tensor([step, 1.0] * 4)),
            lambda step: frozen(torch.randn(8) * step),
            written_over,
        ]
        for index, table in enumerate(ways):
            with self.subTest(index):
                right, wrong = (small_case(lambda s=step, t=table: with_table(t(s))) for step in (0.5, 0.6))
                self.assertEqual(self.record(right, None, force=True).rules.kept, {"table"})
                self.passes(right, (torch.float64, torch.float32, torch.bfloat16))
                self.verdict("setup", wrong)

    def test_freezing_a_fresh_model_keeps_it_seeded(self):
        self.assertEqual(self.record(small_case(lambda: small_net().requires_grad_(False))).rules.kept, set())

    def test_a_model_keeps_its_own_constants_beside_a_reference(self):
        for hold in (nn.Buffer, frozen):
            for wrong in (lambda: torch.linspace(0, 2, 8), lambda: torch.full([8], 3.0)):
                reference = lambda hold=hold: with_table(hold(torch.linspace(0, 1, 8)))  # noqa: E731
                self.record(small_case(reference, reference=reference), force=True)
                self.verdict("math", small_case(lambda h=hold, w=wrong: with_table(h(w())), reference=reference))

    def test_it_still_gets_the_random_buffers_of_its_reference(self):
        case = small_case(
            lambda: with_table(nn.Buffer(torch.zeros(8))), reference=lambda: with_table(nn.Buffer(torch.randn(8)))
        )
        self.record(case)
        self.passes(case)
