"""A large model's runs must give what its plain runs would. Small models are sent along both paths here."""

import copy
import weakref
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import goldens
from goldens.half.segmented_run import SegmentedRun
from goldens.numerics.summary import gap, identical
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.probes import Probe
from goldens.run.runner import Runner
from goldens.run.subject.weights import Jitter
from goldens.spec.events import Event
from goldens.spec.lanes import BF16, FP32, FP64, Lane
from goldens.spec.rules import Rules
from suite.unit.support.cases import CoreTest, Wired, scaled_gradient
from suite.unit.support.lean import all_large

WIDTH, ROWS = 16, 24
LANES = [torch.float64, torch.float32, torch.bfloat16]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


@torch.library.custom_op("goldens_test::narrow_product", mutates_args=())
def narrow_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.float() @ weight.float().T).to(x.dtype)


def net(body=lambda m, x: m.layer(x), change=None, **members):
    """An embedding, a body, a norm and a head."""

    def build():
        made = Wired(
            lambda m, tokens: m.head(m.norm(body(m, m.table(tokens)))),
            table=nn.Embedding(ROWS, WIDTH, padding_idx=3),
            layer=nn.Linear(WIDTH, WIDTH),
            norm=nn.LayerNorm(WIDTH),
            head=nn.Linear(WIDTH, ROWS, bias=False),
            **{name: member() for name, member in members.items()},
        )
        if change:
            change(made)
        return made

    return build


def case_of(model, **options):
    return goldens.Case("Net", model, lambda: torch.randint(ROWS, (2, 8)), **{"budget": 0} | options)


def tie(m):
    m.head.weight = m.table.weight


def load(m):
    m.load_state_dict({name: torch.randn(t.shape) / 4 for name, t in m.state_dict().items()})


def add_tables(m):
    angles = torch.arange(8)[:, None] * torch.exp(torch.arange(0, WIDTH, 2) * -torch.log(torch.tensor(1e4)) / WIDTH)
    table = torch.zeros(8, WIDTH)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    m.register_buffer("places", table, persistent=False)
    m.loose = 1 / 3 ** torch.arange(WIDTH).float()


def with_tables(m, x):
    return m.layer(x + m.places.to(x.dtype) * m.loose.to(x.dtype))


def clamp_in_place(m, x):
    with torch.no_grad():
        m.layer.weight[2:5].clamp_(-0.1, 0.1)
    return m.layer(x).relu_()


def write_through_data(m, x):
    m.layer.weight.data.mul_(0.5)
    return m.layer(x)


def point_at_weight(m, x):
    other = x.new_empty(0)
    other.data = m.layer.weight
    return m.layer(x) + x @ other


def views(m, x):
    first, second = m.layer.weight.chunk(2)
    halves = torch.cat([x @ first.T, functional.linear(x, second)], -1)
    return (
        halves + m.layer.weight[3] + x @ m.layer.weight[:, ::2].repeat(1, 2) + m.layer.weight.view(4, 4, -1).sum((0, 1))
    )


def under_inference_mode(m, x):
    with torch.inference_mode():
        y = m.layer(x)
    return x + y.clone()


def give_other_memory(m, x):
    m.layer.weight.data = m.layer.weight.data / 2
    return m.layer(x)


def swallow_errors(m, x):
    try:
        return m.layer(x) + m.listed[0].sum()
    except Exception:
        return x


def halve_a_gradient_afterwards(m):
    m.norm.weight.register_post_accumulate_grad_hook(lambda _: m.head.weight.grad.mul_(0.5).sum().item() and None)


def twice(m, x, reentrant):
    block = partial(checkpoint, m.layer, use_reentrant=reentrant)
    return block(block(x))


def transposed(weights):
    return {**weights, "layer.weight": weights["layer.weight"].T}


LEAN = {
    "plain": case_of(net()),
    "forward only": case_of(net(), gradients="none"),
    "whole results": case_of(net(), budget=None),
    "a budget that holds some gradients": case_of(net(), budget=5500),
    "tied": case_of(net(change=tie)),
    "loaded": case_of(net(change=load)),
    "built in bf16": case_of(net(change=lambda m: m.bfloat16())),
    "frozen": case_of(net(change=lambda m: m.layer.requires_grad_(False))),
    "tables": case_of(net(with_tables, add_tables)),
    "batch norm and dropout in training": case_of(
        net(lambda m, x: m.more(m.layer(x)), more=lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())), train=True
    ),
    "convolution": case_of(net(lambda m, x: m.more(x), more=lambda: nn.Conv1d(8, 8, 3, padding=1))),
    "attention": case_of(net(lambda m, x: m.more(x), more=lambda: nn.TransformerEncoderLayer(WIDTH, 2, 32, 0))),
    "recurrent": case_of(net(lambda m, x: m.more(x)[0], more=lambda: nn.GRU(WIDTH, WIDTH))),
    "spectral norm": case_of(net(change=lambda m: nn.utils.parametrizations.spectral_norm(m.layer))),
    "max_norm": case_of(net(change=lambda m: setattr(m.table, "max_norm", 0.5))),
    "in place": case_of(net(clamp_in_place)),
    "through data": case_of(net(write_through_data)),
    "pointing at a weight": case_of(net(point_at_weight)),
    "numpy": case_of(net(lambda m, x: x * x.new_tensor(np.abs(m.layer.weight.detach().double().numpy()).sum(0)))),
    "views": case_of(net(views)),
    "inference mode": case_of(net(under_inference_mode)),
    "custom function": case_of(net(lambda m, x: Product.apply(x, m.layer.weight))),
    "custom operator": case_of(net(lambda m, x: narrow_product(x, m.layer.weight)), gradients="none"),
    "checkpointing": case_of(net(partial(twice, reentrant=False))),
    "a hook on a weight": case_of(net(change=lambda m: m.layer.weight.register_hook(lambda g: g * 2))),
    "reference": case_of(net(lambda m, x: x @ m.layer.weight.T + m.layer.bias), reference=net()),
    "loaded reference": case_of(net(change=load), reference=net(change=load)),
}
PLAIN_AFTER_ALL = {
    "weight_map": case_of(net(lambda m, x: x @ m.layer.weight + m.layer.bias), reference=net(), weight_map=transposed),
    "other memory": case_of(net(give_other_memory)),
    "a weight in a list": case_of(net(swallow_errors, lambda m: setattr(m, "listed", [m.layer.weight]))),
    "reentrant checkpointing": case_of(net(partial(twice, reentrant=True))),
    "a gradient that is changed later": case_of(net(change=halve_a_gradient_afterwards)),
    "a copy": case_of(net(lambda m, x: m.layer(x) + copy.deepcopy(m.layer)(x))),
}


def spilling_everything():
    return mock.patch.multiple("goldens.run.lean.spill", ALLOWANCE=0, _SMALLEST=1, _USES_BETWEEN_LOOKS=1)


class LastSubject(Probe):
    def attached(self, subject):
        self.had_lazy_weights = any(isinstance(weight, LazyWeight) for weight in subject.module.parameters())
        return super().attached(subject)


class LeanRunTest(CoreTest):
    def assert_same_run(self, case, lane, jitter=None, rules=None):
        """Gives whether the run that counted had lazy weights."""
        plain = Runner(case, draws=case.train)(lane, jitter=jitter)
        with all_large():
            lean = Runner(case.under(rules or Rules()), draws=case.train)(lane, last := LastSubject(), jitter=jitter)
        self.assertEqual(list(plain.tensors), list(lean.tensors))
        self.assertEqual((plain.ties, plain.facts), (lean.ties, lean.facts))
        for key, summary in plain.tensors.items():
            if lane.precision == FP64:
                self.assertLessEqual(gap(summary, lean.tensors[key]).distance, 1e-13 * max(summary.norm, 1), key)
            elif summary.values is not None:
                self.assertTrue(identical(summary, lean.tensors[key]), key)
        return last.had_lazy_weights

    def test_fp64_over_lazy_weights_gives_the_plain_numbers(self):
        for name, case in LEAN.items():
            with self.subTest(name):
                self.assertTrue(self.assert_same_run(case, Lane("cpu", FP64)))
                self.assertTrue(self.assert_same_run(case, Lane("cpu", FP64), Jitter(1e-3, 1)))
                self.assertTrue(self.assert_same_run(case, Lane("cpu", FP64), rules=Rules(checkpoint=True)))

    def test_a_model_that_cannot_bear_lazy_weights_gets_plain_ones(self):
        for name, case in PLAIN_AFTER_ALL.items():
            with self.subTest(name):
                self.assertFalse(self.assert_same_run(case, Lane("cpu", FP64)))

    def test_narrower_lanes_have_plain_weights_and_the_same_bits(self):
        for name, case in (LEAN | PLAIN_AFTER_ALL).items():
            with self.subTest(name):
                self.assertFalse(self.assert_same_run(case, Lane("cpu", FP32)))
                self.assertFalse(self.assert_same_run(case, Lane("cpu", BF16), Jitter(1e-2, 0)))

    def test_activations_that_wait_on_disk_give_the_same_numbers(self):
        def body(m, x):
            y = m.layer(x).tanh()
            storages.append(weakref.ref(y.untyped_storage()))
            y = m.layer(y).sigmoid()
            y = m.layer(y).tanh()
            y.register_hook(lambda _: sizes.append(storages[-1]().nbytes()))
            return y

        storages, sizes = [], []
        with spilling_everything():
            for name, case in (LEAN | {"watched": case_of(net(body))}).items():
                with self.subTest(name):
                    self.assertTrue(self.assert_same_run(case, Lane("cpu", FP64)))
        self.assertEqual(sizes, [2 * 8 * WIDTH * 8, 0])

    def test_a_write_to_what_backward_needs_raises_as_ever(self):
        with all_large(), self.assertRaisesRegex(goldens.GoldenError, "modified by an inplace operation"):
            Runner(case_of(net(lambda m, x: m.layer(x).sigmoid().mul_(2))))(Lane("cpu", FP64))

    def test_a_small_model_has_plain_weights(self):
        Runner(LEAN["plain"])(Lane("cpu", FP64), last := LastSubject())
        self.assertFalse(last.had_lazy_weights)

    def test_no_large_gradient_outlives_its_turn(self):
        seen = []

        def body(m, x):
            x.register_hook(lambda _: seen.append(torch.Tensor.grad.__get__(m.head.weight) is None))
            return m.layer(x)

        with all_large():
            Runner(case_of(net(body)))(Lane("cpu", FP64))
            Runner(case_of(net(body)))(Lane("cpu", FP32))
        self.assertEqual(seen, [True, False])

    def test_a_model_that_needs_plain_weights_and_has_no_room_for_them_is_an_error(self):
        with all_large(), mock.patch("goldens.run.lean.sizes.machine_memory", return_value=10_000):
            Runner(LEAN["plain"])(Lane("cpu", FP64))
            with self.assertRaisesRegex(
                goldens.GoldenError, "since it gives a weight other memory. But it does not fit"
            ):
                Runner(PLAIN_AFTER_ALL["other memory"])(Lane("cpu", FP64))


class LeanCheckTest(CoreTest):
    def test_segments_have_the_plain_errors_and_the_plain_responses(self):
        def measured(case, golden):
            run = SegmentedRun.of(Runner.of(case, golden), golden, Lane("cpu", BF16))
            self.assertIsNone(run.measure())
            forward = [each for each in run.errors if isinstance(each, Event) and not each.backward][:3]
            kept = [run._shadows.kept(some, Disturbance(0.01, 0)) for some in (forward, run.errors)]
            return [list(run.errors.values()), *({str(name): t for name, t in each.items()} for each in kept)]

        for name in ("tied", "loaded", "views", "in place", "reference", "reentrant checkpointing"):
            with self.subTest(name):
                case = (LEAN | PLAIN_AFTER_ALL)[name]
                self.path.unlink(missing_ok=True)
                golden = self.record(case, [torch.bfloat16])
                plain = measured(case, golden)
                with all_large(), spilling_everything():
                    torch.testing.assert_close(measured(case, golden), plain, rtol=1e-6, atol=1e-6)

    def test_a_golden_of_either_path_passes_on_the_other(self):
        for name in ("tied", "tables", "loaded", "reference", "batch norm and dropout in training"):
            with self.subTest(name):
                self.path.unlink(missing_ok=True)
                self.assertFalse(self.record(LEAN[name], LANES).rules.checkpoint)
                with all_large():
                    self.passes(LEAN[name], LANES)
                    self.assertTrue(self.record(LEAN[name], LANES, force=True).rules.checkpoint)
                    self.passes(LEAN[name], LANES)
                    self.assertEqual(goldens.record(LEAN[name], self.path, LANES).status, "unchanged")
                self.passes(LEAN[name], LANES)

    def test_a_failure_has_its_module_and_its_line(self):
        class Block(nn.Linear):
            def __init__(self, fault=None):
                super().__init__(WIDTH, WIDTH)
                self.fault = fault

            def forward(self, x):
                y = functional.linear(x, self.weight, self.bias)
                return self.fault(y) if self.fault else y

        def with_fault(fault=None, **options):
            return case_of(net(lambda m, x: m.layer(m.block(x)), block=partial(Block, fault)), **options)

        faults = [
            ("math", lambda y: y * 1.2),
            ("math", lambda y: scaled_gradient(y, 1.5)),
            ("precision", lambda y: y * 1.02 if y.dtype is torch.bfloat16 else y),
        ]
        for options in ({}, {"reference": with_fault().model}):
            self.path.unlink(missing_ok=True)
            self.record(with_fault(**options), LANES)
            plain = [self.verdict(verdict, with_fault(fault, **options), torch.bfloat16) for verdict, fault in faults]
            for records_again in (False, True):
                with all_large(), spilling_everything():
                    self.record(with_fault(**options), LANES, force=records_again)
                    for (verdict, fault), was in zip(faults, plain, strict=True):
                        result = self.verdict(verdict, with_fault(fault, **options), torch.bfloat16)
                        self.assertEqual((result.culprit, result.location), ("block", was.location))
                        self.assertIsNotNone(result.location)

    def test_a_renamed_layer_is_still_compared(self):
        def renamed(factor):
            return case_of(
                net(lambda m, x: m.other(x) * factor, lambda m: m.add_module("other", m._modules.pop("layer")))
            )

        with all_large():
            self.record(LEAN["plain"], LANES)
            self.assertEqual(self.verdict("structure", renamed(1), torch.float64).numbers, "same")
            self.assertEqual(self.verdict("math", renamed(-1), torch.float64).numbers, "changed")


class UsersObjectsTest(CoreTest):
    def test_a_model_that_the_user_holds_is_as_it_was_however_the_run_ends(self):
        def interrupted(m, x):
            clamp_in_place(m, x)
            raise KeyboardInterrupt

        for body in (clamp_in_place, write_through_data, give_other_memory, interrupted):
            for weights in ("keep", "seeded"):
                held = net(body, tie)()
                before = [(p, p.data_ptr(), p.detach().clone()) for p in held.parameters()]
                case = case_of(lambda held=held: held, weights=weights)
                for precision in (FP64, FP32, BF16):
                    with self.subTest(body=body, weights=weights, precision=precision), all_large():
                        if body is interrupted:
                            self.assertRaises(KeyboardInterrupt, Runner(case), Lane("cpu", precision))
                        else:
                            Runner(case)(Lane("cpu", precision))
                        for now, (was, address, values) in zip(held.parameters(), before, strict=True):
                            self.assertIs(now, was)
                            self.assertEqual((type(now), now.data_ptr(), now.grad), (nn.Parameter, address, None))
                            self.assertTrue(torch.equal(now, values))
        self.assertNotIn("data", vars(torch.Tensor))

    def test_values_that_a_fresh_model_borrows_are_not_written_to(self):
        array, tensor = np.ones((WIDTH, WIDTH), np.float32), torch.ones(WIDTH, WIDTH)
        for borrowed in (lambda: torch.from_numpy(array), lambda: tensor):
            model = net(write_through_data, lambda m, b=borrowed: setattr(m.layer, "weight", nn.Parameter(b())))
            with all_large():
                for precision in (FP32, FP64, FP32):
                    Runner(case_of(model, weights="keep"))(Lane("cpu", precision))
        self.assertEqual((array.min(), tensor.min().item()), (1, 1))

    def test_a_function_that_built_afresh_may_later_hand_over_the_users_model(self):
        made = [None]
        case = case_of(lambda: made[0] or net()(), weights="keep")
        with all_large():
            Runner(case)(Lane("cpu", BF16))
            made[0] = net()()
            before = made[0].layer.weight.detach().clone()
            Runner(case)(Lane("cpu", BF16))
        torch.testing.assert_close(made[0].layer.weight.detach(), before, rtol=0, atol=0)

    def test_a_fresh_model_runs_on_the_memory_that_it_was_loaded_into(self):
        addresses = []

        def note(m, x=None):
            addresses.append(m.layer.weight.data_ptr())
            return x

        with all_large():
            Runner(case_of(net(note, lambda m: load(m) or note(m))))(Lane("cpu", FP32))
        self.assertEqual(addresses[-1], addresses[-2])
