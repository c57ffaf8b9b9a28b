"""A structure that changed: the verdict on the numbers."""

import random
from collections import namedtuple
from dataclasses import replace

import torch
from torch import nn

import goldens
from goldens.spec.keys import Kind
from goldens.spec.lanes import FP32, Lane
from goldens.verbs.check import check_lane
from suite.unit.support.cases import CoreTest, Wired, scaled_gradient
from suite.unit.support.folders import WIDE


def case(build, inputs=lambda: torch.randn(12, 6), **options):
    return goldens.Case("Net", build, inputs, **options)


def around(body, slope=0.1):
    """`slope` is the bug, in a module after the body."""
    return nn.Sequential(nn.Linear(6, 6), body(), nn.LeakyReLU(slope), nn.Linear(6, 3))


def attend(q, k, v):
    return (q @ k.T).softmax(-1) @ v


def apart(names="qkv", order="qkv", wiring=attend):
    roles = dict(zip("qkv", names, strict=True))
    members = {roles[role]: nn.Linear(6, 6) for role in order}

    def run(m, x):
        made = {role: getattr(m, roles[role])(x) for role in order}
        return wiring(**made)

    return lambda: Wired(run, **{name: nn.Linear(6, 6) for name in members})


def joined(order="qkv", wiring=attend, cut=lambda y: y.chunk(3, -1)):
    return lambda: Wired(lambda m, x: wiring(**dict(zip(order, cut(m.proj(x)), strict=True))), proj=nn.Linear(6, 18))


def listed():
    def expert():
        return Wired(lambda m, x: m.b(m.a(x).relu() * m.c(x)), **{n: nn.Linear(*size, bias=False) for n, size in SIZES})

    return Wired(
        lambda m, x: sum(e(x) * x[:, [i]] for i, e in enumerate(m.all)), all=nn.ModuleList(expert() for _ in "123")
    )


def stacked():
    def run(m, x):
        second, first = (x @ m.wide).chunk(2, -1)
        return ((first.relu() * second) @ m.narrow.mT * x.T[:3, :, None]).sum(0)

    return Wired(run, wide=nn.Parameter(torch.empty(3, 6, 8).normal_()), narrow=nn.Parameter(torch.randn(3, 6, 4)))


SIZES = (("a", (6, 4)), ("b", (4, 6)), ("c", (6, 4)))


class UpgradeTest(CoreTest):
    def numbers(self, expected, subject, dtype=torch.float32):
        result = goldens.check(subject, self.path, dtype=dtype)
        self.assertEqual(result.numbers, expected, str(result))
        self.assertFalse(result.ok)
        self.assertLessEqual(len(str(result).splitlines()), 25)
        return result


class Weights(UpgradeTest):
    def tells_apart(self, old, new):
        self.record(case(lambda: around(old)), force=True)
        same = self.numbers("same", case(lambda: around(new)))
        self.assertIn("the numbers are the same", str(same).splitlines()[0])
        changed = self.numbers("changed", case(lambda: around(new, 0.11)))
        self.assertEqual((changed.verdict, changed.culprit, changed.operation), ("math", "2", "leaky_relu"))
        return same

    def test_any_names_in_any_order(self):
        draw = random.Random(0)
        for _ in range(3):
            self.tells_apart(apart(), apart(draw.sample("xyz", 3), draw.sample("qkv", 3)))

    def test_joined_and_split_in_any_order(self):
        self.assertIn("(joined)", str(self.tells_apart(apart(), joined("vqk"))))
        self.assertIn("(split)", str(self.tells_apart(joined("kvq"), apart())))

    def test_experts_that_are_stacked_joined_and_transposed_at_once_and_back(self):
        self.tells_apart(listed, stacked)
        self.tells_apart(stacked, listed)

    def test_a_square_weight_that_was_renamed_and_transposed(self):
        right = lambda: Wired(lambda m, x: x @ m.kernel, kernel=nn.Parameter(torch.randn(6, 6)))  # noqa: E731
        self.tells_apart(lambda: nn.Linear(6, 6, bias=False), right)

    def test_a_linear_layer_that_became_a_convolution_of_width_one(self):
        self.tells_apart(
            lambda: Wired(lambda m, x: m.a(x), a=nn.Linear(6, 6)),
            lambda: Wired(lambda m, x: m.a(x[..., None])[..., 0], a=nn.Conv1d(6, 6, 1)),
        )

    def test_a_form_that_is_not_known_is_never_called_a_bug(self):
        self.record(case(lambda: around(apart())))
        interleaved = joined(cut=lambda y: y.unflatten(-1, (6, 3)).unbind(-1))
        result = self.numbers("not compared", case(lambda: around(interleaved)))
        self.assertEqual((result.verdict, result.culprit), ("structure", None))

    def test_a_bug_beside_joined_weights_is_known_by_their_products(self):
        self.record(case(lambda: around(apart())))
        halved = joined(wiring=lambda q, k, v: attend(q / 2, k, v))
        self.assertEqual(self.numbers("changed", case(lambda: around(halved))).culprit, "1")

    def test_a_weight_that_is_added_or_dropped(self):
        self.record(case(lambda: around(lambda: nn.Linear(6, 6))))
        self.numbers("not compared", case(lambda: around(lambda: nn.Linear(6, 6, bias=False))))
        self.record(case(lambda: around(nn.Tanh)))
        self.numbers("not compared", case(lambda: around(nn.PReLU)))
        unused = lambda: Wired(lambda m, x: x.tanh(), spare=nn.Linear(2, 2))  # noqa: E731
        self.numbers("same", case(lambda: around(unused)))

    def test_loaded_weights_are_paired_by_value_so_their_gradients_are_compared(self):
        def loaded(body, state, factor=1.0):
            def build():
                net = body()
                net.load_state_dict(state)
                return Wired(lambda m, x: scaled_gradient(m.net(x), factor), net=net)

            return case(build)

        torch.manual_seed(0)
        old = apart()().state_dict()
        new = {f"proj.{leaf}": torch.cat([old[f"{n}.{leaf}"] for n in "kqv"]) for leaf in ("weight", "bias")}
        self.record(loaded(apart(), old))
        self.assertIn("grad net.q.weight", [f.key for f in self.numbers("same", loaded(joined("kqv"), new)).findings])
        self.numbers("changed", loaded(joined("kqv"), new, 1.01))

    def test_a_half_lane_is_judged_too(self):
        self.record(case(lambda: around(apart())), [*WIDE, torch.float16])
        self.assertTrue(self.numbers("same", case(lambda: around(joined())), torch.float16).segmented)
        coarse = joined(
            wiring=lambda q, k, v: attend(q, k, v if v.element_size() > 2 else v.to(torch.float8_e5m2).half())
        )
        self.assertEqual(self.numbers("changed", case(lambda: around(coarse)), torch.float16).verdict, "precision")


def heads(pack, factor=1.0):
    def run(m, x):
        hidden = scaled_gradient(m.body(x), factor)
        return pack(m.first(hidden), m.second(hidden))

    return case(lambda: Wired(run, body=nn.Linear(6, 6), first=nn.Linear(6, 4), second=nn.Linear(6, 4)))


def without_main(by_key):
    return {key: value for key, value in by_key.items() if key.kind != Kind.MAIN_GRAD}


class Outputs(UpgradeTest):
    def test_gradients_are_compared_after_an_output_is_dropped(self):
        golden = self.record(heads(lambda a, b: {"main": a, "aux": b}))
        self.numbers("same", heads(lambda a, b: {"main": a}))
        self.numbers("changed", heads(lambda a, b: {"main": a}, 1.001))
        older = replace(
            golden,
            format=3,
            tensors=without_main(golden.tensors),
            tolerances={lane: without_main(each) for lane, each in golden.tolerances.items()},
        )
        result = check_lane(heads(lambda a, b: {"main": a}), older, Lane("cpu", FP32))
        self.assertEqual(result.numbers, "same")
        self.assertRegex(str(result), "gradients were not compared.*--force")

    def test_it_is_never_the_same_without_the_main_output(self):
        self.record(heads(lambda a, b: {"main": a, "aux": b}))
        self.numbers("not compared", heads(lambda a, b: {"aux": b}))
        self.numbers("not compared", heads(lambda a, b: {"aux": b, "other": a.softmax(-1)}))
        self.record(heads(lambda a, b: {"logits": a, "loss": b.mean()}))
        self.numbers("not compared", heads(lambda a, b: {"logits": a}))

    def test_a_tuple_that_gains_names_or_another_order(self):
        pair = namedtuple("Pair", "b a")
        self.record(heads(lambda a, b: (a, b)))
        self.numbers("same", heads(lambda a, b: pair(b, a)))
        self.numbers("changed", heads(lambda a, b: pair(a * 1.001, b)))
        self.numbers("changed", heads(lambda a, b: pair(b, a), 1.001))

    def test_a_renamed_output_whose_values_moved_a_little_has_changed(self):
        self.record(heads(lambda a, b: {"main": a, "aux": b}))
        self.numbers("changed", heads(lambda a, b: {"main": a, "new": a * 2, "extra": b * 1.001}))
        self.numbers("changed", heads(lambda a, b: {"new": a * 2, "first": a + 1e-3, "aux": b}))

    def test_a_second_output_that_is_renamed_and_far_off_is_never_the_same(self):
        self.record(heads(lambda a, b: {"main": a, "aux": b.tanh(), "best": b.argmax(-1)}))
        for other in (
            lambda a, b: {"main": a, "extra": -b.tanh(), "best": b.argmax(-1)},
            lambda a, b: {"main": a, "aux": b.tanh(), "choice": b.argmin(-1)},
        ):
            self.assertIn("under a new name, with other values", str(self.numbers("not compared", heads(other))))
            self.assertEqual(goldens.record(heads(other), self.path, same_numbers=True).status, "not accepted")
        self.numbers("same", heads(lambda a, b: {"main": a, "total": b.sum(), "best": b.argmax(-1)}))

    def test_an_inner_tensor_that_is_near_a_dropped_output_is_not_taken_for_it(self):
        self.record(heads(lambda a, b: {"main": a, "aux": b * 1.001}))
        self.numbers("same", heads(lambda a, b: {"main": a, "inner": b}))

    def test_a_stray_detach_is_not_the_same_and_a_frozen_weight_is(self):
        self.record(heads(lambda a, b: (a, b)))
        self.numbers("not compared", heads(lambda a, b: (a.detach(), b.detach())))

        def frozen():
            model = heads(lambda a, b: (a, b)).model()
            model.second.requires_grad_(False)
            return model

        self.numbers("same", case(frozen))


class Blame(CoreTest):
    def test_a_factor_that_moves_between_modules_is_not_the_culprit(self):
        def net(first, second, slope):
            def scaled(factor):
                return Wired(lambda m, x: m.fc(x) * factor, fc=nn.Linear(6, 6, bias=False))

            return case(lambda: nn.Sequential(scaled(first), scaled(second), nn.LeakyReLU(slope)))

        self.record(net(0.3, 1, 0.1))
        result = self.verdict("math", net(1, 0.3, 0.2))
        self.assertEqual((result.culprit, result.operation), ("2", "leaky_relu"))
        self.assertNotIn("separate", str(result))

    def test_a_change_in_another_branch_is_named_too(self):
        def net(left, right):
            sides = {"left": nn.LeakyReLU(left), "right": nn.LeakyReLU(right), "after": nn.Tanh()}
            return case(lambda: Wired(lambda m, x: m.after(m.left(x) * m.right(-x)), **sides))

        self.record(net(0.1, 0.1))
        self.assertNotIn("separate", str(self.verdict("math", net(0.2, 0.1))))
        both = self.verdict("math", net(0.2, 0.2))
        self.assertEqual(both.culprit, "left")
        self.assertRegex(str(both), "a separate change.* is in right")
