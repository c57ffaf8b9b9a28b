"""Tolerances that wrong math cannot hide in, and that correct rearrangements fit into."""

from functools import partial

import torch
from torch.nn import functional

import goldens
from goldens import assert_matches
from suite.unit.kernels.test_assertion import DTYPES, HALF, AssertionTest, doubling, randn
from suite.unit.support.warned import warns


class HugeElementsTest(AssertionTest):
    def test_a_mask_of_any_size_hides_nothing_in_the_scores_or_after_the_softmax(self):
        def scores(x, mask, scale=0.5):
            return x * scale + mask

        def weights(*arguments, **options):
            return scores(*arguments, **options).softmax(-1)

        for dtype, size in [(torch.float32, 1e12), (torch.bfloat16, 100), (torch.bfloat16, 1e9), (torch.float16, 6e4)]:
            inputs = randn(12, 24, dtype=dtype).detach(), -size * (torch.arange(24) >= 5).to(dtype).expand(12, 24)
            for plain in (scores, weights):
                with self.subTest(plain.__name__, dtype=dtype, size=size):
                    self.tells_apart(partial(plain), partial(plain, scale=0.55), plain, inputs)

    def test_rows_that_are_masked_throughout_hide_nothing_in_the_others(self):
        def weights(x, mask, scale=0.5):
            return (x * scale + mask).softmax(-1)

        for dtype in DTYPES:
            inputs = randn(12, 24, dtype=dtype), -3e4 * (torch.arange(12) >= 8).to(dtype)[:, None]
            self.tells_apart(partial(weights), partial(weights, scale=0.53), weights, inputs)

    def test_one_huge_element_or_row_hides_nothing_in_the_others(self):
        for place in ((3, 3), 3):
            x = randn(16, 32, dtype=torch.float32).detach()
            x[place] = x[place].abs() * 1e9
            self.tells_apart(functional.silu, functional.gelu, lambda x: x * x.sigmoid(), x)

    def test_leftovers_beside_the_written_part_of_a_buffer_hide_nothing(self):
        def append(x, cache, factor=1.0):
            cache[5] = x * factor

        leftovers = torch.randn(64, 32) * 10 ** (12 * torch.rand(64, 32))
        self.tells_apart(partial(append), partial(append, factor=1.001), append, (torch.randn(32), leftovers))

    def test_a_huge_input_lends_no_scale_to_a_result_of_zeros(self):
        def clipped(x, out, least=0.0):
            return out.copy_((-x.abs()).clamp(min=least))

        inputs = torch.randn(8, 8), torch.full((8, 8), 1e20)
        self.tells_apart(partial(clipped), partial(clipped, least=-0.1), clipped, inputs)

    def test_a_tiny_result_is_not_taken_for_zero(self):
        self.tells_apart(lambda x: x * 1e-14, lambda x: x * 2e-14, lambda x: x / 1e14, torch.randn(8, 8))


class CancellationTest(AssertionTest):
    def test_a_wrong_gradient_of_a_confident_loss_fails(self):
        def plain(logits, target):
            wide = logits.float()
            return (wide.logsumexp(1) - wide.gather(1, target[:, None])[:, 0]).sum()

        def fused(logits, target, factor=1.0):
            return functional.cross_entropy(doubling(lambda g: 2 * factor * g)(logits.float()) / 2, target) * len(
                target
            )

        target = torch.arange(96) % 20
        for dtype in HALF:
            for margin in (9, 13):
                logits = (torch.randn(96, 20) + margin * functional.one_hot(target)).to(dtype).requires_grad_()
                with self.subTest(dtype=dtype, margin=margin):
                    self.tells_apart(fused, partial(fused, factor=1.12), plain, (logits, target))

    def test_a_kernel_may_round_where_the_gradient_is_all_cancellation(self):
        def plain(x):
            return functional.layer_norm(x.float(), [2]).to(x.dtype)

        with warns(UserWarning, "rounding is as large as input_grad 0"):
            assert_matches(lambda x: functional.layer_norm(x, [2]), plain, (5 * randn(1, 2)).detach().requires_grad_())

    def test_a_gradient_that_is_zero_in_math_may_be_rounding_and_no_more(self):
        def shifted(x, shift, leak=0.0):
            return (x + shift).softmax(-1) + leak * (shift - shift.detach())

        def plain(x, shift):
            return (x + 0 * shift).softmax(-1)

        for dtype in DTYPES:
            with self.subTest(dtype):
                inputs = randn(16, 64, dtype=dtype), randn(16, 1, dtype=dtype, seed=1)
                self.tells_apart(shifted, partial(shifted, leak=0.01), plain, inputs)

    def test_a_saturated_tanh_may_take_its_gradient_from_its_rounded_output(self):
        def plain(x):
            return x.to(torch.promote_types(x.dtype, torch.float32)).tanh().to(x.dtype)

        for dtype in HALF:
            with self.subTest(dtype):
                x = (3 + 0.3 * randn(32, 40, dtype=dtype)).detach().requires_grad_()
                self.tells_apart(torch.tanh, lambda x: x.detach().tanh() + (x - x.detach()) / 16, plain, x)

    def test_an_output_that_zeros_would_pass_for_is_refused(self):
        def wiped(x):
            return (x + 4096) - 4096

        for candidate in (wiped, torch.clone, torch.zeros_like):
            with self.assertRaisesRegex(goldens.GoldenError, "zeros would pass.*Upcast"):
                assert_matches(candidate, wiped, randn(8, 8).detach())
        self.passes(torch.zeros_like, lambda x: x - x, randn(8, 8).detach())

    def test_an_empty_result_is_judged_by_its_shape_and_dtype(self):
        x = randn(0, 8)
        with warns(UserWarning, "output is empty"):
            assert_matches(torch.exp, torch.neg, x)
        self.fails("shape", torch.t, torch.neg, x)
        self.fails("dtype", lambda x: x.float(), torch.neg, x)


class IntegersTest(AssertionTest):
    def test_any_way_of_breaking_near_ties_passes_and_one_wrong_index_fails(self):
        choosers = {
            "argmax": lambda scores: scores.argmax(-1),
            "first of a sort": lambda scores: scores.argsort(dim=-1, descending=True)[:, :40].int(),
            "topk of saturated scores": lambda scores: scores.sigmoid().topk(4).indices,
            "sorted set": lambda scores: scores.topk(3).indices.sort().values,
        }
        for seed, (name, choose) in enumerate(choosers.items()):

            def wide(x, weight, choose=choose):
                return choose(x.float() @ weight.float() / 4)

            def narrow(x, weight, choose=choose):
                return choose(x @ weight / 4)

            def wrong(x, weight):
                return torch.cat([wide(x, weight)[:-1], wide(-x, weight)[-1:]])

            inputs = randn(128, 16, seed=seed).detach(), randn(16, 200, seed=9).detach()
            with self.subTest(name):
                self.assertFalse(torch.equal(wide(*inputs), narrow(*inputs)))
                self.passes(narrow, wide, inputs)
                self.passes(wide, narrow, inputs)
                self.fails(r"at \[127", wrong, narrow, inputs)

    def test_a_tie_excuses_only_the_tied_indices_and_each_only_once(self):
        x = torch.tensor([[0.1, 2.5, 0.3, 2.5, -1.2]])
        for chosen, passes in {(3, 1): True, (1, 3): True, (1, 2): False, (3, 3): False, (1, 7): False}.items():
            arguments = (lambda x, chosen=chosen: torch.tensor([chosen]), lambda x: x.topk(2).indices, x)
            self.passes(*arguments) if passes else self.fails("output", *arguments)

    def test_codes_and_flags_may_differ_only_at_their_thresholds(self):
        def codes(x, rounding=torch.round):
            return rounding(x / x.abs().amax(-1, keepdim=True) * 127).to(torch.int8)

        for dtype in HALF:
            x = randn(64, 64, dtype=dtype).detach()
            self.tells_apart(codes, partial(codes, rounding=torch.trunc), lambda x: codes(x.float()), x)
            self.tells_apart(lambda x: x.sigmoid() > 0.5, lambda x: x > 0.1, lambda x: x.float().sigmoid() > 0.5, x)


def scan(x, log_decay):
    states = [x[0]]
    for value, decay in zip(x[1:], log_decay[1:].exp(), strict=True):
        states.append(states[-1] * decay + value)
    return torch.stack(states)


def scan_as_a_product(x, log_decay, leak=1.0, store=torch.float32):
    assert x.dtype is torch.float32
    total = (log_decay * leak).cumsum(0).to(store).float()
    earlier = torch.ones(len(x), len(x), dtype=torch.bool).tril()[..., None]
    return ((total[:, None] - total).where(earlier, -torch.inf).exp() * x).sum(1)


class RearrangementsTest(AssertionTest):
    def test_a_scan_as_one_product_passes_and_small_faults_in_it_fail(self):
        inputs = randn(96, 4, dtype=torch.float32), (-2 * torch.rand(96, 4)).requires_grad_()
        self.tells_apart(scan_as_a_product, partial(scan_as_a_product, leak=1.0002), scan, inputs)
        self.fails("output", partial(scan_as_a_product, store=torch.float16), scan, inputs)

    def test_a_moving_sum_from_prefix_sums_passes(self):
        def from_prefixes(x):
            total = functional.pad(x.cumsum(1), (1, 0))
            return total[:, 4:] - total[:, :-4]

        self.passes(from_prefixes, lambda x: x.unfold(1, 4, 1).sum(-1), torch.rand(8, 512))

    def test_a_small_error_that_is_not_rounding_still_fails(self):
        self.fails("math changed", lambda x: x.sin() + 5e-6 * x.cos(), torch.sin, randn(32, 32, dtype=DTYPES[0]))
