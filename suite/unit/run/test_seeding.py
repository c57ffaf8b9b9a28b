"""From version 2 of the seeding rules, a model's state is free of the order of draws and agrees with its weights."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from goldens.run.subject.builder import with_subject
from goldens.spec.lanes import Lane
from goldens.spec.rules import Rules
from suite.unit.numerics.test_stream import digest
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case


def built(model, look, seeding=2, precision="fp32", **options):
    """What `look` sees in the model, once it is ready to run."""
    case = small_case(model, **options).under(Rules(seeding))
    with torch.no_grad():
        return with_subject(case, Lane("cpu", precision), lambda subject: look(subject.module))


class Features(nn.Module):
    def __init__(self, extra=False, names=("a", "b")):
        super().__init__()
        if extra:
            nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))
        self.linear = nn.Linear(8, 8)
        for name in names:
            self.register_buffer(name, torch.randn(8, 8) * 3)
        self.register_buffer("rotation", torch.linalg.qr(torch.randn(5, 5))[0], persistent=False)
        self.register_buffer("cut", nn.init.trunc_normal_(torch.empty(7)))
        self.plain = [torch.randperm(9)]
        self.pruned = prune.random_unstructured(nn.Linear(3, 4), "weight", 0.5)
        layer = nn.Module()
        layer.register_buffer("phase", torch.rand(6))
        self.copied = copy.deepcopy(layer)

    def state(self):
        return {name: t.tolist() for name, t in (*self.named_buffers(), ("plain", self.plain[0]))}


class RandomStateTest(CoreTest):
    def test_other_draws_and_the_order_of_definition_do_not_matter(self):
        state = built(Features, Features.state)
        for model in (
            lambda: Features(extra=True),
            lambda: Features(names=("b", "a")),
            lambda: torch.manual_seed(5) and Features(),
        ):
            self.assertEqual(built(model, Features.state), state)
        self.assertEqual(built(lambda: Features(extra=True), Features.state, weights="keep")["a"], state["a"])

    def test_each_keeps_its_distribution_and_has_its_own_values(self):
        state = built(Features, Features.state)
        self.assertNotEqual(state["a"], state["b"])
        self.assertNotEqual(state["a"], built(Features, Features.state, seed=1)["a"])
        self.assertAlmostEqual(torch.tensor(state["a"]).std().item(), 3, delta=0.7)
        self.assertEqual(sorted(state["plain"]), list(range(9)))
        rotation = torch.tensor(state["rotation"])
        torch.testing.assert_close(rotation @ rotation.T, torch.eye(5))
        wide = built(Features, Features.state, precision="fp64")
        torch.testing.assert_close(wide, state, rtol=1e-6, atol=1e-6)

    def test_one_more_layer_before_a_random_buffer_passes_every_lane(self):
        def case(extra):
            def model():
                features = Features(extra)
                features.forward = lambda x: features.linear(x @ features.a)
                return features

            return small_case(model)

        self.record(case(False), None)
        self.passes(case(True), (torch.float64, torch.float32, torch.float16, torch.bfloat16))

    def test_a_renamed_buffer_keeps_its_values(self):
        before, after = (built(lambda name=name: Features(names=[name]), Features.state)[name] for name in ("a", "z"))
        self.assertEqual(before, after)

    def test_a_closures_tensor_is_state_too(self):
        def model(extra):
            for _ in range(extra):
                torch.randn(8)
            table = torch.randn(8)
            return lambda x: x * table

        first, second = (built(lambda n=n: model(n), lambda module: module(torch.ones(8)).tolist()) for n in (1, 2))
        self.assertEqual(first, second)

    def test_the_values_of_both_versions_are_pinned(self):
        self.assertEqual(
            [digest(built(Features, Features.state, seeding)["a"]) for seeding in (1, 2)],
            ["1cea9f697687", "50eecf533f6f"],
        )

    def test_a_model_without_random_state_is_built_once(self):
        builds = []

        def model():
            builds.append(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GRU(8, 8)))
            builds[-1].register_buffer("mask", torch.ones_like(builds[-1][0].weight))
            return builds[-1]

        built(model, id)
        self.assertEqual(len(builds), 1)


class Quantised(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        nn.init.normal_(self.weight, std=0.02)
        self.register_buffer("average", self.weight.detach().clone())
        self.register_buffer("scale", self.weight.detach().abs().amax(1) / 127)


class DerivedStateTest(CoreTest):
    def test_buffers_that_were_computed_from_a_weight_follow_its_seeded_values(self):
        weight, average, scale = built(Quantised, lambda m: (m.weight.data, m.average.data, m.scale.data))
        self.assertTrue(torch.equal(weight, built(lambda: nn.Linear(8, 8), lambda module: module.weight.data)))
        self.assertTrue(torch.equal(average, weight))
        self.assertTrue(torch.equal(scale, weight.abs().amax(1) / 127))

    def test_a_spectral_normed_weight_has_norm_one(self):
        def norm(module, dim):
            for hook in module._forward_pre_hooks.values():
                hook(module, ())
            return torch.linalg.matrix_norm(module.weight.movedim(dim, 0).flatten(1), 2).item()

        def after_weight_norm(layer):
            return parametrizations.spectral_norm(parametrizations.weight_norm(layer))

        layers = {0: lambda: nn.Conv2d(8, 32, 3), 1: lambda: nn.ConvTranspose1d(8, 4, 3)}
        for wrap in (parametrizations.spectral_norm, nn.utils.spectral_norm, after_weight_norm):
            for dim, layer in layers.items():
                with self.subTest(wrap=wrap, dim=dim):
                    found = built(lambda wrap=wrap, layer=layer: wrap(layer()), lambda m, dim=dim: norm(m, dim))
                    self.assertAlmostEqual(found, 1, delta=0.02)
        older = built(lambda: nn.utils.spectral_norm(layers[0]()), lambda module: norm(module, 0), seeding=1)
        self.assertGreater(older, 2)

    def test_an_orthogonal_weight_stays_orthogonal(self):
        for size in (3, 8):
            weight = built(lambda n=size: parametrizations.orthogonal(nn.Linear(8, n)), lambda m: m.weight.detach())
            torch.testing.assert_close(weight @ weight.T, torch.eye(size))

    def test_only_the_padding_row_is_zero(self):
        for layer in (nn.Embedding, nn.EmbeddingBag):
            for seeding, zeros in ((1, []), (2, [4])):
                table = built(lambda layer=layer: layer(5, 3, padding_idx=-1), lambda m: m.weight.data, seeding)
                self.assertEqual([row for row in range(5) if not table[row].any()], zeros)

    def test_half_lanes_can_judge_every_tensor_of_a_spectral_normed_stack(self):
        def case(slope):
            def model():
                a, b, c, d = (parametrizations.spectral_norm(nn.Conv1d(8, 8, 3)) for _ in range(4))
                return nn.Sequential(a, nn.LeakyReLU(slope), b, nn.Tanh(), c, nn.Tanh(), d, nn.Tanh())

            return small_case(model, lambda: torch.randn(2, 8, 16))

        self.record(case(0.2), None)
        for dtype in (torch.float16, torch.bfloat16):
            self.assertEqual(self.verdict("ok", case(0.2), dtype).blind, 0)
            self.assertEqual(self.verdict("math", case(0.4), dtype).culprit, "1")
