"""`renamed=` keeps a golden through a rename."""

import random
from collections import OrderedDict
from dataclasses import replace

import torch
from torch import nn

import goldens
from goldens.diff.difference import difference
from goldens.diff.report import describe_difference
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import new_name
from goldens.upgrades.renames import likely_renames
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import WIDE, small_case, small_net
from suite.unit.support.review import small_golden


class Block(nn.Module):
    def __init__(self, first, slope):
        super().__init__()
        self.first, self.slope = first, slope
        self.add_module(first, nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)))
        self.fc2 = nn.Linear(16, 8)

    def forward(self, x):
        hidden = nn.functional.leaky_relu(self.get_submodule(self.first)(x), self.slope)
        return x + self.fc2(hidden)


def blocks(first="fc1", slope=0.1, **options):
    return small_case(lambda: nn.Sequential(Block(first, slope), Block(first, slope)), **options)


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


UP = {"*.fc1": "*.up"}


class RenameTest(CoreTest):
    def test_a_renamed_model_passes_the_untouched_golden(self):
        dtypes = [*WIDE, torch.float16]
        for train in (False, True):
            self.record(blocks(train=train), dtypes, force=True)
            self.passes(blocks("up", renamed=UP, train=train), dtypes)
        self.assertEqual(self.verdict("math", blocks("up", 0.2, renamed=UP, train=True)).culprit, "0")

    def test_the_failure_gives_the_keyword_and_says_whether_the_numbers_match(self):
        self.record(blocks())
        self.assertIn('renamed={"*.fc1": "*.up"}, the numbers match', str(self.verdict("structure", blocks("up"))))
        with_bug = str(self.verdict("math", blocks("up", 0.2)))
        self.assertIn("the math changed in module 0", with_bug)
        self.assertIn("hidden = nn.functional.leaky_relu(", with_bug)

    def test_recording_stores_the_map_so_the_keyword_can_go(self):
        old = self.record(blocks())
        new = self.record(blocks("up", renamed=UP))
        self.assertEqual(describe_difference(difference(old, new)), ["renamed, values unchanged: '*.fc1' to '*.up'"])
        for case in (blocks("up", renamed=UP), blocks("up")):
            self.passes(case)
            self.record(case)
            self.assertEqual(self.recording.status, "unchanged")
        newer = self.record(blocks("wide", renamed=UP | {"*.up": "*.wide"}), force=True)
        self.passes(blocks("wide"))
        self.assertEqual(difference(old, newer).values, [])

    def test_a_diff_tells_a_rename_from_a_rename_with_a_bug(self):
        old = self.record(blocks())
        text = "\n".join(describe_difference(difference(old, self.record(blocks("up", 0.2, renamed=UP)))))
        self.assertNotIn("values unchanged", text)
        self.assertRegex(text, r"values changed in \d+ tensors, first in module 0:")
        self.record(blocks("other", 0.2))
        self.assertIn("the numbers are the same", str(self.recording))
        self.record(blocks("third", 0.3))
        self.assertRegex(str(self.recording), '(?s)numbers.*changed.*declare renamed={"\\*.other": "\\*.third"}')

    def test_an_inserted_layer_shifts_names_that_still_exist(self):
        def layers(*extra):
            return lambda: nn.Sequential(*extra, nn.Linear(8, 8), nn.Linear(8, 8))

        self.record(small_case(layers()))
        shift = self.verdict("structure", small_case(layers(nn.Identity()))).renamed
        self.assertEqual(shift, {"0": "1", "1": "2"})
        case = small_case(layers(nn.Identity()), renamed=shift)
        self.record(case)
        self.passes(case)

    def test_wrapping_unwrapping_and_single_parameters(self):
        self.record(small_case())
        wrapped = small_case(lambda: named(net=small_net()), renamed={"": "net"})
        self.assertEqual(self.verdict("structure", replace(wrapped, renamed={})).renamed, {"": "net"})
        self.record(wrapped)
        self.passes(small_case(renamed={"net": ""}))

        def scaled(name):
            module = nn.ParameterDict({name: torch.ones(8)})
            return lambda x: x * module[name]

        self.record(small_case(lambda: scaled("bias")), force=True)
        self.passes(small_case(lambda: scaled("gain"), renamed={"bias": "gain"}))

    def test_ties_widening_and_kept_weights(self):
        def tied(name, **options):
            def model():
                net = named(**{name: nn.Linear(8, 8), "middle": nn.Linear(8, 8)})
                net.middle.weight = net[0].weight
                return net

            return small_case(model, **options)

        self.record(tied("first", widen={"*first.bias": 2}))
        self.passes(tied("z", widen={"*z.bias": 2}, renamed={"first": "z"}))
        self.verdict("setup", tied("z", widen={"*bias": 2}, renamed={"first": "z"}))
        for weights in ("seeded", "keep"):
            self.record(tied("a", weights=weights), force=True)
            self.passes(tied("z", weights=weights, renamed={"a": "z"}))
            self.assertEqual(self.verdict("structure", tied("z", weights=weights)).renamed, {"a": "z"})

    def test_a_reference_or_its_model_may_be_renamed(self):
        def case(model, reference, slope=0.1, **options):
            return blocks(model, slope, reference=blocks(reference).model, **options)

        self.record(case("fc1", "fc1"))
        for names in (("up", "fc1"), ("fc1", "up"), ("up", "up")):
            self.passes(case(*names, renamed=UP))

    def test_bad_maps_are_refused(self):
        self.record(blocks())
        for renamed, message in (
            ({"fc1": "up"}, "whole name, such as '0.fc1'"),
            ({"0": "1"}, "would give 2 weights the name"),
        ):
            with self.assertRaisesRegex(goldens.GoldenError, message):
                goldens.check(blocks("up", renamed=renamed), self.path)
        for renamed in (["fc1"], {"a": 1}, {"*.a": "b"}, {"a.": "b"}):
            with self.assertRaisesRegex(goldens.GoldenError, "from old name to new"):
                blocks(renamed=renamed)

    def test_a_guessed_map_gives_every_weight_its_new_name(self):
        def weights(names):
            return {Key(Kind.WEIGHT, name): Summary((size,)) for size, name in enumerate(names)}

        draw = random.Random(0)
        for _ in range(100):
            old, new = (
                [".".join([*draw.choices("ab01", k=draw.randrange(3)), f"w{n}"]) for n in range(5)] for _ in range(2)
            )
            (guess,) = likely_renames(replace(small_golden(), tensors=weights(old)), weights(new), [])
            self.assertEqual([new_name(guess, name) for name in old], new)


class ChangedValuesTest(CoreTest):
    def test_recording_names_the_first_module_and_sums_up_small_drifts(self):
        self.record(small_case())
        self.record(small_case(lambda: small_net(1e-4)))
        self.assertIn("first in module 1:", str(self.recording))
        self.assertRegex(str(self.recording), r"tolerances? grew with the new values, by at most \d+%")
        self.assertNotRegex(str(self.recording), r"WIDENED.*\((1\.0\d*x|\+.*%)\)")
