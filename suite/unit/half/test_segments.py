"""Half precision, segment by segment: what it catches, what it lets pass, and where it says that it cannot work."""

from dataclasses import replace
from functools import partial, reduce

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import goldens
from goldens import GoldenError
from goldens.audit.auditor import audit
from goldens.diff.difference import difference
from goldens.diff.listing import describe_golden
from goldens.spec.lanes import BF16, Column, Lane
from goldens.store.files import load
from suite.unit.support.cases import CoreTest, scaled_gradient

FP16, LANES = torch.float16, [torch.float64, torch.float16]


class Hook(nn.Module):
    """Applies a function in half precision only."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) if self.function and x.element_size() == 2 else x * 1


def deep(fault=None):
    """So deep that a small fault in one layer is lost in the rounding of the others."""
    layers = [module for _ in range(6) for module in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    return nn.Sequential(*layers[:7], Hook(fault), *layers[7:])


def case_of(model=deep, rows=24, **options):
    return goldens.Case("Net", model, lambda: torch.randn(rows, 32), **options)


def noisy(x):
    return x + 3e-3 * x.detach() * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.dtype)


def scaled(x):
    return x * 1.003


FAULTS = {
    "scale": scaled,
    "noise": noisy,
    "backward": partial(scaled_gradient, factor=1.003),
}


class Catching(CoreTest):
    def test_a_small_fault_that_passes_end_to_end_fails_in_its_own_module(self):
        self.record(case_of(), LANES)
        self.assertGreater(self.verdict("ok", case_of(), FP16).segmented, 40)
        for name, fault in FAULTS.items():
            with self.subTest(name):
                self.verdict("ok", case_of(partial(deep, fault), stepwise=False), FP16)
                result = self.verdict("precision", case_of(partial(deep, fault)), FP16)
                self.assertEqual(result.culprit, "7")
                self.assertRegex(str(result), r"\d segments? failed.*\n +the (output|gradient out) of module 7")

    def test_a_tied_weights_gradient_is_not_blamed_on_one_of_its_modules(self):
        def model(factor=1.0):
            pair = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
            weight = pair[1].weight = pair[0].weight
            weight.register_hook(lambda gradient: gradient * factor if gradient.element_size() == 2 else gradient)
            return nn.Sequential(pair, deep())

        self.record(case_of(model), LANES)
        self.assertEqual(self.verdict("precision", case_of(partial(model, 1.003)), FP16).culprit, "0")

    def test_autocast_lanes_are_stepped(self):
        def model(fault=None):
            return nn.Sequential(nn.Linear(32, 32), Hook(fault), deep())

        self.record(case_of(model, autocast=True), [torch.float32])
        self.verdict("ok", case_of(model), FP16, autocast=True)
        self.assertEqual(self.verdict("precision", case_of(partial(model, scaled)), FP16, autocast=True).culprit, "1")

    def test_one_wrong_row_in_many_fails(self):
        def model(fault=None):
            return nn.Sequential(nn.Linear(32, 16), Hook(fault))

        def spoil_last_row(x):
            return torch.cat([x[:-1], 1.1 * x[-1:]])

        self.record(case_of(model, 20_000), LANES)
        result = self.verdict("precision", case_of(partial(model, spoil_last_row), 20_000), FP16)
        self.assertIn("worst row", str(result))

    def test_recording_does_not_absorb_a_new_fault_unasked(self):
        old = self.record(case_of(), LANES)
        faulty = case_of(partial(deep, scaled))
        self.assertRaisesRegex(GoldenError, "fp16 lost accuracy", self.record, faulty, LANES)
        self.assertRaisesRegex(GoldenError, "lost accuracy", self.record, faulty, LANES, calibrate="cpu")
        new = self.record(faulty, LANES, accept_precision=True)
        self.verdict("ok", faulty, FP16)
        self.assertIn("segment 7 output", [row.key for row in difference(old, new).widened])

    def test_a_fault_that_is_there_at_recording_is_named_until_it_is_mended(self):
        golden = self.record(case_of(partial(deep, scaled)), LANES)
        for text in (str(self.recording), describe_golden(golden)):
            self.assertIn("NOISY in fp16: the output of module 7 already loses", text)
        self.assertNotIn("NOISY", describe_golden(self.record(case_of(), LANES)))
        self.verdict("precision", case_of(partial(deep, scaled)), FP16)

    def test_the_audit_and_the_blind_counts_see_the_steps(self):
        case = case_of(lambda: nn.Sequential(*deep()[:5]), dtypes=[torch.float32, torch.bfloat16])
        golden, lane = self.record(case, None), Lane("cpu", BF16)
        sizes = [
            audit(replace(case, stepwise=on), golden, [lane]).caught["cpu bf16"]["0"]["gradient"]
            for on in (True, False)
        ]
        self.assertLess(*sizes)
        wide = {key: bound._replace(distance=1e9, along=1e9) for key, bound in golden.tolerances[BF16].items()}
        blunt = replace(golden, tolerances=golden.tolerances | {Column(BF16): wide})
        self.assertEqual(blunt.blind_tensors(Column(BF16))[0], [])
        self.assertEqual(len(blunt.blind_tensors(Column(BF16), stepwise=False)[0]), 10)


TABLE = torch.linspace(0.1, 1, 32, dtype=torch.float64)


class Awkward(nn.Module):
    """In-place operations, a shared and repeated module, checkpointing, dropout, routing, integers and a cache."""

    def __init__(self, fault=None):
        super().__init__()
        self.shared, self.relu, self.drop = nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Dropout(0.25)
        self.block = nn.Sequential(nn.Linear(32, 32), Hook(fault), nn.Tanh())
        self.router, self.experts = nn.Linear(32, 3), nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.table, self.passing, self.norm = nn.Embedding(3, 32), nn.Identity(), nn.BatchNorm1d(32)

    def forward(self, x):
        cache = []
        for _ in range(3):
            x = self.shared(x)
            self.relu(x)
            cache.append(x)
        x = checkpoint(self.block, self.drop(x), use_reentrant=False) * self.passing(TABLE.to(x).expand_as(x))
        choice = self.router(x).softmax(-1).argmax(-1)
        routed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            routed[choice == index] = expert(x[choice == index])
        return {"out": self.norm(routed + self.table(choice)), "cache": cache}


class Coping(CoreTest):
    def test_awkward_code_is_stepped_and_leaves_the_users_tensors_alone(self):
        before = TABLE.clone()
        self.record(case_of(Awkward, train=True), LANES)
        self.assertNotIn("NOISY", str(self.recording))
        self.assertTrue(self.verdict("ok", case_of(Awkward, train=True), FP16).segmented)
        self.assertEqual(
            self.verdict("precision", case_of(partial(Awkward, scaled), train=True), FP16).culprit, "block.1"
        )
        self.assertTrue(torch.equal(TABLE, before))

    def test_a_layer_norm_passes_on_fewer_threads_than_it_was_recorded_with(self):
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        case = case_of(lambda: nn.Sequential(nn.LayerNorm(32)), 4096)
        torch.set_num_threads(32)
        self.record(case, [torch.bfloat16])
        self.assertNotIn("NOISY", str(self.recording))
        torch.set_num_threads(1)
        self.verdict("ok", case, torch.bfloat16)

    def test_an_embedding_row_that_is_read_many_times_is_not_called_noisy(self):
        self.record(goldens.Case("Rows", lambda: nn.Embedding(2, 64), lambda: torch.randint(2, (4096,))), LANES)
        self.assertNotIn("NOISY", str(self.recording))

    def test_a_kernel_may_write_to_its_input_behind_autograds_back(self):
        class Doubling(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                if x.dtype is torch.float64:
                    return 2 * x
                x.data.mul_(2)
                return x

            @staticmethod
            def backward(context, gradient):
                return 2 * gradient

        def model():
            hook = Hook()
            hook.forward = Doubling.apply
            return nn.Sequential(nn.Linear(32, 32), hook, nn.Linear(32, 32))

        self.record(case_of(model), LANES)
        self.assertNotIn("NOISY", str(self.recording))
        self.assertTrue(self.verdict("ok", case_of(model), FP16).segmented)

    def test_a_step_that_absorbed_a_module_may_round_more_until_it_is_recorded(self):
        def rounding_twice_as_much(x):
            signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            return (x.float() * (1 + 2e-3 * signs)).to(x.dtype)

        def model(inner):
            return nn.Sequential(nn.Linear(32, 32), inner(), *deep())

        self.record(case_of(partial(model, lambda: nn.Sequential(Hook(), Hook()))), LANES)
        self.verdict("ok", case_of(partial(model, lambda: Hook(rounding_twice_as_much))), FP16)
        self.verdict("precision", case_of(partial(model, lambda: Hook(scaled))), FP16)
        self.verdict(
            "precision", case_of(partial(model, lambda: nn.Sequential(Hook(rounding_twice_as_much), Hook()))), FP16
        )

    def test_a_fused_stack_is_not_called_noisy_for_the_relus_that_flip_inside_it(self):
        def plain():
            return nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(32, 32), nn.ReLU())))

        def fused():
            model = plain()
            layers = model[::2]
            model.forward = lambda x: reduce(
                lambda y, layer: functional.linear(y, layer.weight, layer.bias).relu(), layers, x
            )
            return model

        self.record(case_of(fused, 512, reference=plain), LANES)
        self.assertNotIn("NOISY", str(self.recording))

    def test_layers_that_become_one_step_pass_though_their_relus_flip(self):
        class Stack(nn.ModuleList):
            def __init__(self, call):
                super().__init__(nn.Linear(32, 32) for _ in range(4))
                self.call = call

            def forward(self, x):
                for layer in self:
                    x = self.call(layer, x).relu()
                return x

        def fused(layer, x):
            return functional.linear(x, layer.weight) + layer.bias

        for seed in range(3):
            self.record(case_of(partial(Stack, nn.Linear.__call__), 256, seed=seed), LANES)
            self.verdict("ok", case_of(partial(Stack, fused), 256, seed=seed), FP16)


def half_only(x):
    if x.element_size() != 2:
        raise NotImplementedError("half precision only")
    return x.tanh()


class Sum(nn.Module):
    """Sums a row in `parts`, each added in the lane's own dtype."""

    def __init__(self, parts=1):
        super().__init__()
        self.parts = parts

    def forward(self, x):
        return sum(part.sum(-1) for part in x.chunk(self.parts, -1))


class Kernels(CoreTest):
    def test_a_model_with_a_half_only_kernel_is_stepped_through_its_reference(self):
        def case(fault=None):
            def model():
                kernel = Hook()
                kernel.forward = half_only
                return nn.Sequential(deep(fault), kernel)

            return case_of(model, reference=lambda: nn.Sequential(deep(), nn.Tanh()))

        self.record(case(), [FP16])
        self.verdict("ok", case(), FP16)
        self.assertEqual(self.verdict("changed", case(scaled), FP16).culprit, "0.7")

    def test_a_kernel_is_held_to_its_own_accuracy_even_where_the_reference_is_worse(self):
        def case(parts):
            inputs = partial(torch.randn, 256, 64)
            return goldens.Case("Sum", partial(Sum, parts), inputs, reference=partial(Sum, 64))

        self.record(case(1), LANES)
        self.verdict("ok", case(2), FP16)
        self.verdict("precision", case(64), FP16)
        self.record(case(64), LANES, force=True)
        self.verdict("precision", case(64), FP16)
        self.record(case(64), LANES, calibrate="cpu", accept_precision=True)
        self.verdict("ok", case(64), FP16)

    def test_a_kernel_that_is_wrong_at_recording_does_not_match_its_reference(self):
        self.record(case_of(partial(deep, scaled), reference=deep), LANES)
        self.assertTrue(self.recording.failing)


class EndToEndOnly(CoreTest):
    def assert_says(self, reason, case):
        self.record(case, [torch.float32, FP16], force=True)
        self.assertIn(f"fp16 is judged end to end only: {reason}", str(self.recording))
        result = self.verdict("ok", case, FP16)
        self.assertEqual(result.segmented, 0)
        self.assertIn(f"judged end to end only: {reason}", str(result))

    def test_without_an_fp64_run(self):
        def refusing(x):
            if x.dtype is torch.float64:
                raise NotImplementedError
            return x.tanh()

        self.assert_says("there is no fp64 run", case_of(lambda: refusing))

    def test_where_hooks_change_the_model(self):
        class Shy(nn.Linear):
            def forward(self, x):
                return super().forward(x) * (1.001 if self._forward_hooks else 1)

        self.assert_says("hooks change", case_of(partial(Shy, 32, 8)))

    def test_a_model_that_compiles_itself_still_runs_its_compiled_code(self):
        def wrong_backend(graph, _):
            return lambda *args: [2 * result for result in graph(*args)]

        def model(backend=None):
            return nn.Sequential(
                nn.Linear(32, 8), Hook(torch.compile(lambda x: x * 1, backend=backend) if backend else None)
            )

        self.addCleanup(torch.compiler.reset)
        self.record(case_of(model), LANES)
        result = self.verdict("math", case_of(partial(model, wrong_backend)), FP16)
        self.assertIn("end to end only: the model compiles code of its own", str(result))

    def test_it_can_be_turned_off(self):
        self.record(case_of(stepwise=False), LANES)
        self.assertEqual(load(self.path).segments, {})
        self.assertEqual(str(self.verdict("ok", case_of(stepwise=False), FP16)), "Net [cpu fp16]: ok")
