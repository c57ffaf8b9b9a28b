"""The inputs that stress=True tries."""

from functools import partial

import torch
from torch.nn import functional

from goldens.kernels.pair import Trial
from goldens.kernels.stress import stress_trials
from suite.unit.kernels.test_assertion import DTYPES, AssertionTest, double, randn


class RangesTest(AssertionTest):
    def test_every_trial_keeps_each_input_in_its_range(self):
        for dtype in DTYPES:
            x = torch.randn(10, 16)
            forms = (x, x.sigmoid(), functional.logsigmoid(x), x.softmax(1), x.log_softmax(1), functional.normalize(x))
            trials = list(stress_trials(Trial((*(form.to(dtype) for form in forms), torch.arange(10) + 6))))
            self.assertGreater(max(trial.inputs[0].abs().max() for trial in trials), 256)
            self.assertLess(min(trial.inputs[1].min() for trial in trials), 1e-3)
            for trial in trials:
                _, gates, logs, p, log_p, units, indices = (tensor.double() for tensor in trial.inputs)
                self.assertTrue(gates.min() >= 0 and gates.max() <= 1 and gates.median() > 0.1)
                self.assertTrue(logs.max() <= 0 and logs.min() > -6 and indices.max() < p.shape[1])
                for total in (p.sum(1), log_p.exp().sum(1), units.norm(dim=1)):
                    self.assertLess((total - 1).abs().max(), 0.03, trial.description)

    def test_a_missing_epsilon_is_found_on_probabilities(self):
        def entropy(p, eps=1e-5):
            assert p.max() <= 1
            return (p + eps).log() * (1 - p)

        self.tells_apart(
            partial(entropy), partial(entropy, eps=0), entropy, (0.2 + torch.rand(8, 8) / 2).bfloat16(), stress=True
        )


class LayoutsTest(AssertionTest):
    def test_offsets_are_tried_and_keep_the_alignment(self):
        def aligned(x):
            assert x.data_ptr() % 16 == 0
            return x * 2

        def from_the_start(x):
            return x.as_strided(x.shape, x.stride(), 0) * 2

        for dtype in DTYPES:
            x = randn(5, 7, dtype=dtype)
            self.passes(aligned, double, x, stress=True)
            self.fails("storage offset", from_the_start, double, x, stress=True)

    def test_odd_widths_are_tried_in_all_inputs_and_may_be_refused(self):
        def scaled(x, weight, width, refuse=False):
            assert not (refuse and width % 8)
            whole = torch.arange(width) < width // 8 * 8
            return x * weight * whole

        def plain(x, weight, width):
            return x * weight

        inputs = randn(3, 32), randn(32, seed=1), 32
        self.passes(partial(scaled, refuse=True), plain, inputs, stress=True)
        self.fails("last partial block of columns.*width of 31", scaled, plain, inputs, stress=True)

    def test_a_width_that_one_side_has_built_in_is_left_out(self):
        self.passes(lambda x: x.mean(-1), lambda x: x.sum(-1) / 16, randn(3, 16, dtype=torch.float32), stress=True)

    def test_a_width_that_the_reference_cuts_in_two_stays_even(self):
        def swapped(x, block=1):
            return x.roll(x.shape[-1] // 2, -1) * (torch.arange(x.shape[-1]) < x.shape[-1] // block * block)

        def plain(x):
            return torch.cat([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1)

        twice = randn(3, 8).detach().repeat(1, 2)  # As a table of cosines is.
        self.passes(torch.clone, plain, twice, stress=True)
        self.passes(swapped, plain, randn(3, 16), stress=True)
        self.fails("width of 14", partial(swapped, block=8), plain, randn(3, 16), stress=True)

    def test_a_permutation_is_not_cut(self):
        trials = stress_trials(Trial((torch.randn(4, 16), torch.arange(16).flip(0))))
        self.assertEqual({trial.inputs[1].unique().numel() for trial in trials}, {16})
