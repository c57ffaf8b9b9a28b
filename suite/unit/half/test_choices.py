"""Ranks and roundings in half precision: near-ties pass, and choices that no near-tie explains fail."""

import torch
from torch import nn

from suite.unit.support.cases import CoreTest, Wired
from suite.unit.support.folders import small_case

HALVES = (torch.float16, torch.bfloat16)


def split_sums(layer, x):
    half = x.shape[-1] // 2
    return x[..., :half] @ layer.weight[:, :half].T + (x[..., half:] @ layer.weight[:, half:].T + layer.bias)


def choosing(choose, seed=0):
    def build():
        return nn.Sequential(nn.Linear(8, 24), Wired(lambda m, x: (x.sin(), choose(x.softmax(-1)))))

    return small_case(build, lambda: torch.randn(200, 8), seed=seed)


def spoilt(choose):
    """One row's choice is another row's, in half precision alone."""

    def wrong(scores):
        chosen = choose(scores)
        if scores.element_size() == 2:
            chosen[5] = choose(scores.flip(-1))[5]
        return chosen

    return wrong


class Choices(CoreTest):
    def test_one_wrong_row_of_indices_fails_though_others_have_near_ties(self):
        ways = {
            "argmax": lambda scores: scores.argmax(-1),
            "topk": lambda scores: scores.topk(3).indices,
            "sort": lambda scores: scores.argsort(-1),
            "threshold": lambda scores: scores > 1 / 24,
        }
        for name, choose in ways.items():
            self.record(choosing(choose), HALVES, force=True)
            for dtype in HALVES:
                with self.subTest(name, dtype=dtype):
                    self.verdict("ok", choosing(lambda s, c=choose: c(s.float().log().softmax(-1).to(s.dtype))), dtype)
                    result = self.verdict("precision", choosing(spoilt(choose)), dtype)
                    self.assertEqual(result.culprit, "1")
                    self.assertIn("no near-tie explains", str(result))

    def test_a_sort_of_nearly_tied_scores_bears_a_rewrite(self):
        def case(rewritten, seed):
            def wiring(model, x, boxes):
                linear = split_sums if rewritten else nn.Linear.__call__
                logits = linear(model.score, linear(model.hidden, x).tanh()).squeeze(-1)
                scores = 1 / (1 + (-logits).exp()) if rewritten else logits.sigmoid()
                best = scores.sort(descending=True).indices[:20]
                return scores[best], boxes[best]

            def inputs():
                return torch.randn(1, 16) + 1e-5 * torch.randn(200, 16), torch.rand(200, 4)

            return small_case(
                lambda: Wired(wiring, hidden=nn.Linear(16, 32), score=nn.Linear(32, 1)), inputs, seed=seed
            )

        for seed in range(4):
            self.record(case(False, seed), None, force=True)
            self.passes(case(True, seed), (torch.float32, *HALVES))

    def test_fake_quantisation_bears_a_rewrite_and_not_another_step_size(self):
        def case(seed, rewritten=False, levels=15):
            def quantised(x):
                step = x.detach().abs().max() / levels
                return x + ((x * (1 / step) if rewritten else x / step).round() * step - x).detach()

            def layer(*sizes):
                return Wired(lambda m, x: quantised(x) @ quantised(m.weight).T, weight=nn.Linear(*sizes).weight)

            return small_case(lambda: nn.Sequential(layer(8, 32), nn.Tanh(), layer(32, 8)), seed=seed)

        for seed in range(6):
            self.record(case(seed), None, force=True)
            self.passes(case(seed, rewritten=True), (torch.float32, *HALVES))
            self.verdict("math", case(seed, levels=16))

    def test_a_shape_that_changes_in_one_lane_alone_is_lost_precision(self):
        def case(shift):
            def selected(x):
                return x[x > (shift if x.dtype is torch.float16 else 0)]

            return small_case(lambda: nn.Sequential(nn.Identity(), Wired(lambda m, x: selected(x))))

        self.record(case(0), None)
        self.assertEqual(self.verdict("precision", case(0.5), torch.float16).culprit, "1")
