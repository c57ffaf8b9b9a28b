"""Each side of assert_matches runs with its own weights."""

import copy

import torch
from torch import nn

from goldens import assert_matches
from suite.unit.kernels.test_assertion import DTYPES, AssertionTest, doubling, randn
from suite.unit.support.warned import warns


class Waves(nn.Module):
    def __init__(self, rates, persistent=True):
        super().__init__()
        self.register_buffer("rates", rates, persistent)

    def forward(self, x):
        return x * (torch.arange(len(x))[:, None] * self.rates).sin().to(x.dtype)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(16, 16), nn.Linear(16, 2, False), nn.Linear(2, 16, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self, scale=1.0):
        layer = copy.deepcopy(self.base)
        layer.weight.data += scale * self.up.weight.data @ self.down.weight.data
        return layer


class OwnWeightsTest(AssertionTest):
    def test_a_table_may_round_another_way_but_not_be_wrong_or_narrower(self):
        steps = torch.linspace(0, 1, 16)
        rates = 500**-steps
        other_formula = (-steps.double() * torch.tensor(500.0).double().log()).exp().float().nextafter(rates * 2)
        for persistent in (True, False):
            right, wrong, plain = (Waves(each, persistent) for each in (other_formula, 400**-steps, rates))
            self.tells_apart(right, wrong, plain, torch.randn(600, 16))
        self.fails("output", Waves(rates.bfloat16()), Waves(rates), randn(600, 16))

    def test_merged_weights_pass_and_a_wrong_merge_fails(self):
        for dtype in DTYPES:
            plain = Adapted().to(dtype)
            with torch.no_grad():
                self.tells_apart(plain.merged(), plain.merged(1.2), plain, randn(24, 16, dtype=dtype))

    def test_only_weights_of_equal_name_and_value_have_their_gradients_compared(self):
        class WrongBiasGradient(nn.Linear):
            def forward(self, x):
                return x @ self.weight.T + doubling(lambda upstream: upstream * 3)(self.bias) / 2

        plain, wrong, x = nn.Linear(16, 16), WrongBiasGradient(16, 16), torch.randn(24, 16)
        wrong.load_state_dict(plain.state_dict())
        self.fails("grad bias", wrong, plain, x)
        with warns(UserWarning, "grad 0.bias and 1 more are not checked"):
            assert_matches(wrong, nn.Sequential(plain), x)

    def test_a_tensor_that_both_hold_is_paired_under_any_name(self):
        layer = nn.Linear(16, 16)
        self.passes(nn.Sequential(layer), layer, torch.randn(24, 16))

    def test_copying_by_name_leaves_out_what_only_one_side_has(self):
        plain, fused = nn.Linear(16, 16), nn.Linear(16, 16)
        plain.register_buffer("mask", torch.ones(4))
        fused.register_buffer("gain", torch.full((4,), 2.0))
        fused.register_forward_hook(lambda module, _, output: output * module.gain[0] / 2)
        self.passes(fused, plain.eval(), torch.randn(24, 16), weight_map=dict)
