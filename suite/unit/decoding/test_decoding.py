"""Models that choose tokens, one after another."""

import importlib.util
import itertools
import unittest
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn

import goldens
from goldens.decoding.keys import decodes, is_scores
from goldens.decoding.tokens import describe_tokens
from goldens.numerics.summary import Summary
from goldens.spec.keys import Key, Kind
from suite.unit.support.cases import CoreTest

ALL = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
VOCABULARY, NEW_TOKENS = 64, 8


class Recurrent(nn.Module):
    """Its logits are a function of the running sum of embeddings, which is its cache."""

    def __init__(self, eps=1e-6, flatten=1.0, half_only_error=0.0):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, 16), nn.LayerNorm(16, eps=eps)
        self.head, self.flatten, self.half_only_error = nn.Linear(16, VOCABULARY, bias=False), flatten, half_only_error

    def forward(self, tokens, cache=0):
        sums = self.embedding(tokens).cumsum(1) + cache
        logits = self.head(self.norm(sums)) * self.flatten + (self.flatten != 1)
        return logits * (1 + self.half_only_error * (logits.element_size() == 2)), sums[:, -1:]


def greedy(scores):
    return scores.argmax(-1, keepdim=True)


def decoder(choose=greedy, cached=False, stale=False, **changes):
    def build():
        model = Recurrent(**changes)

        def generate(tokens):
            fresh, cache = tokens, 0
            for index in range(NEW_TOKENS):
                logits, state = model(fresh, cache) if cached else model(tokens)
                fresh, cache = choose(logits[:, -1]), cache if stale and index == 3 else state
                tokens = torch.cat([tokens, fresh], 1)
            return tokens

        return generate

    return goldens.Case("Decoder", build, lambda: torch.randint(VOCABULARY, (3, 4)))


def top_p(scores):
    chances, order = scores.div_(0.7).softmax(-1).sort(descending=True)
    return order.gather(-1, torch.multinomial(chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0), 1))


class HandWrittenDecodingTest(CoreTest):
    def test_near_ties_flip_no_token_and_blind_no_lane(self):
        case = decoder(flatten=1e-3)  # bf16 rounds most of these logits to one value.
        golden = self.record(case, ALL)
        self.assertEqual(sum(map(is_scores, golden.tensors)), NEW_TOKENS)
        for dtype in ALL:
            result = self.verdict("ok", case, dtype)
            self.assertEqual((result.blind, result.judged), (0, NEW_TOKENS + 1))
            self.assertEqual([finding.allowed for finding in result.findings if finding.key == "output"], [0])

    def test_sampling_passes_and_its_own_bugs_fail(self):
        self.record(decoder(top_p), ALL)
        self.passes(decoder(top_p), ALL)
        result = self.verdict("math", decoder(lambda scores: top_p(scores * 3)), torch.bfloat16)
        self.assertRegex(str(result), r"output first differs at position \d+ of row \d: token \d+, was \d+")

    def test_scores_show_what_tokens_do_not(self):
        self.record(decoder(), ALL)
        result = self.verdict("math", decoder(eps=2e-6))
        self.assertEqual(result.culprit, "norm")
        self.assertIsNotNone(result.location)
        self.assertIn("the tokens are the same", str(result))
        self.verdict("precision", decoder(half_only_error=0.03), torch.float16)

    def test_cached_decoding_is_held_to_the_full_pass(self):
        self.record(decoder(), ALL)
        self.passes(replace(decoder(cached=True), same_as=decoder()), ALL)
        result = self.verdict("math", replace(decoder(cached=True, stale=True), same_as=decoder()))
        wrong = [finding.key.name for finding in result.findings if is_scores(finding.key) and not finding.ok]
        self.assertEqual(wrong[0], "(scores).4")

    def test_scores_are_found_if_the_choice_is_made_outside_torch(self):
        def in_numpy(scores):
            return torch.from_numpy(scores.detach().double().numpy().argmax(-1)[:, None])

        def in_python(scores):
            return torch.tensor([[row.index(max(row))] for row in scores.tolist()])

        self.record(decoder(in_numpy), ALL)
        self.passes(decoder(in_python), ALL)
        self.verdict("math", decoder(in_numpy, eps=2e-6))

    def test_recording_says_so_if_the_scores_cannot_be_seen(self):
        def by_threshold(scores):
            return (scores > 0).sum(-1, keepdim=True)

        self.assertFalse(decodes(self.record(decoder(by_threshold)).tensors))
        self.assertIn("only integers are judged", str(self.recording))

    def test_a_closure_over_a_bound_method_has_its_weights_and_scores_found(self):
        def build():
            step = Recurrent().__call__

            def generate(tokens):
                for _ in range(NEW_TOKENS):
                    tokens = torch.cat([tokens, step(tokens)[0][:, -1:].argmax(-1)], 1)
                return tokens

            return generate

        self.record(decoder())
        self.passes(replace(decoder(), model=build))

    def test_a_classifier_is_not_a_decoder(self):
        def build():
            layer = nn.Linear(8, 4)
            return lambda x: (layer(x), layer(x).argmax(-1))

        self.assertFalse(decodes(self.record(goldens.Case("Classifier", build, lambda: torch.randn(5, 8))).tensors))


class HalfSamplerTest(CoreTest):
    def test_a_sampler_that_raises_or_overflows_on_half_scores_is_not_green(self):
        first = torch.arange(VOCABULARY) == 0
        broken = {
            "cannot be converted": lambda scores: scores.masked_fill(first, -1e9),
            "NaN, infinity or nothing but zeros": lambda scores: (scores * 20).exp().masked_fill(first, 0),
            "nothing but zeros": lambda scores: (scores - 30).exp().masked_fill(first, 0),
        }
        right = decoder(lambda scores: greedy(scores.masked_fill(first, -torch.inf)))
        self.record(right, ALL)
        for words, change in broken.items():
            wrong = decoder(lambda scores, change=change: greedy(change(scores)))
            self.verdict("ok", wrong)
            with self.assertRaisesRegex(goldens.GoldenError, f"(?=.*given scores in torch.float16).*{words}"):
                goldens.check(wrong, self.path, dtype=torch.float16)
        goldens.record(wrong, self.folder / "wrong.h5")
        with self.assertRaisesRegex(goldens.GoldenError, "has no fp16 lane"):
            goldens.check(wrong, self.folder / "wrong.h5", dtype=torch.float16)

    def test_a_sampler_that_starts_to_stray_fails(self):
        def through_floats(scores):
            return (greedy(scores) + 1000).to(scores.dtype).long() - 1000 & 63

        self.record(decoder(), ALL)
        for words, choose in {
            "no near-tie": lambda s: greedy(s + 2000),
            "ranks the scores alike": through_floats,
        }.items():
            self.verdict("ok", decoder(choose))
            self.assertIn(words, str(self.verdict("changed", decoder(choose), torch.bfloat16)))

    def test_right_samplers_pass_for_any_seed(self):
        def gumbel(scores):
            return greedy(scores.div(0.8).softmax(-1) / torch.empty_like(scores).exponential_())

        def top_k(scores):
            best, places = scores.topk(5)
            return places.gather(-1, torch.multinomial(best.softmax(-1), 1))

        for seed, choose in enumerate((greedy, top_p, gumbel, top_k) * 2):
            case = replace(decoder(choose), seed=seed)
            golden = self.record(case, [torch.bfloat16], force=True)
            self.assertEqual([name for name in golden.excused if "sampler" in name], [], golden.excused)
            self.passes(case, [torch.bfloat16])


class Layout(nn.Module):
    """Decodes three rows from a window of tokens, with time along the dimension `time`."""

    def __init__(self, time, window, wrong_row=None):
        super().__init__()
        self.time, self.window, self.scores = time, window, nn.Embedding(VOCABULARY, VOCABULARY)
        gains = torch.tensor([1.5 if row == wrong_row else 1 for row in range(3)])[:, None, None].movedim(1, time)
        self.scores.register_forward_hook(lambda module, args, scores: scores * gains.to(scores))

    def forward(self, tokens):
        tokens = tokens.movedim(1, self.time)
        for _ in range(3):
            seen = tokens.movedim(self.time, 0)[-self.window :].movedim(0, self.time)
            tokens = torch.cat(
                [tokens, self.scores(seen).select(self.time, -1).argmax(-1).unsqueeze(self.time)], self.time
            )
        return tokens


class LayoutTest(CoreTest):
    def test_every_row_is_judged_whichever_dimension_counts_time(self):
        def case(*arguments):
            return goldens.Case("Layout", lambda: Layout(*arguments), lambda: torch.randint(VOCABULARY, (3, 3)))

        for time, window in itertools.product((0, 1), (1, 3, 99)):
            with self.subTest(time=time, window=window):
                self.record(case(time, window), [torch.float32], force=True)
                self.verdict("ok", case(time, window))
                for row in (0, 2):
                    self.verdict("math", case(time, window, row))

    def test_a_draft_model_is_judged_and_guided_too(self):
        def case(eps=1e-6):
            def build():
                models = nn.ModuleList([Recurrent(flatten=1e-3), Recurrent(eps, flatten=1e-3)])

                def generate(tokens):
                    for _ in range(4):
                        main, draft = (greedy(model(tokens)[0][:, -1]) for model in models)
                        tokens = torch.cat([tokens, main, draft], 1)
                    return tokens

                return generate

            return replace(decoder(), model=build)

        self.record(case(), ALL)
        self.passes(case(), ALL)
        self.verdict("math", case(eps=2e-6), torch.float64)


class CompiledDecoderTest(CoreTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.compiler.reset)

    def compiling(self, form, gain=1):
        def backend(graph, inputs):
            def run(*given):
                self.graphs_run += 1
                return [each * gain if each.is_floating_point() else each for each in graph(*given)]

            return run

        def build():
            model = Recurrent()
            compiled = partial(torch.compile, backend=backend, fullgraph=True)

            def generate(tokens):
                def step(last):
                    return greedy(scores(last)[0][:, -1])

                scores = compiled(model) if form == "model" else model
                for _ in range(3):
                    tokens = torch.cat([tokens, (compiled(step) if form == "step" else step)(tokens[:, -2:])], 1)
                return tokens

            return generate

        self.graphs_run = 0
        return replace(decoder(), model=build)

    def test_compiled_scores_run_compiled(self):
        self.record(self.compiling(None), [torch.float32, torch.bfloat16])
        for form, dtype in itertools.product(("model", "step"), (torch.float32, torch.bfloat16)):
            with self.subTest(form=form, dtype=dtype):
                self.verdict("ok", self.compiling(form), dtype)
                self.assertGreaterEqual(self.graphs_run, 3)
                self.assertIn("compiled", str(self.verdict("math", self.compiling(form, 1.5), dtype)))

    def test_they_do_so_where_fp32_is_the_truth(self):
        right, wrong = self.compiling("model"), self.compiling("model", 1.5)
        right.model.no_fp64 = wrong.model.no_fp64 = "its kernels lack fp64"
        self.assertEqual(self.record(right, [torch.float32]).truth, "fp32")
        self.assertFalse(goldens.check(wrong, self.path).ok)

    def test_a_flipped_near_tie_fails_no_compiled_or_exported_run(self):
        class Plain:
            name = "plain"

            def run(self, module, inputs):
                return module(*inputs)

        case = decoder(flatten=1e-3)
        self.record(case, [torch.bfloat16])
        with mock.patch("goldens.run.executors.compiled.inductor_backend", return_value=lambda graph, inputs: graph):
            self.assertIn("flipped a near-tie", str(self.verdict("ok", case, torch.bfloat16, compiled=True)))
            self.assertFalse(goldens.check(decoder(flatten=0.1), self.path, dtype=torch.bfloat16, compiled=True).ok)
        with self.assertRaisesRegex(goldens.GoldenError, "rounding may flip them"):
            goldens.check(case, self.path, dtype=torch.bfloat16, backend=Plain())


class FirstTokenTest(unittest.TestCase):
    def words(self, was, now):
        was, now = (Summary(np.shape(rows), "int64", np.array(rows)) for rows in (was, now))
        return describe_tokens(Key(Kind.OUTPUT), was, now)

    def test_the_earliest_position_counts_and_not_the_first_row(self):
        words = self.words([[1, 2, 3], [4, 5, 6]], [[1, 2, 9], [4, 7, 6]])
        self.assertEqual(words, "output first differs at position 1 of row 1: token 7, was 5")

    def test_other_lengths(self):
        self.assertEqual(self.words([1, 2, 3], [1, 5]), "output first differs at position 1: token 5, was 2")
        self.assertEqual(self.words([1, 2, 3], [1, 2]), "output has the same first 2 tokens, and then ends")
        self.assertIsNone(self.words([1, 2], [1, 2]))


def llama(eps=1e-6, seed=0, tokens=3, **options):
    def model():
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, rms_norm_eps=eps, pad_token_id=0, **sizes)
        return transformers.LlamaForCausalLM(config).generate

    def inputs():
        return {"input_ids": torch.randint(3, VOCABULARY, (2, 4)), "max_new_tokens": tokens, **options}

    return goldens.Case("Llama", model, inputs, seed=seed)


WAYS: dict[str, dict[str, object]] = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_p": 0.9, "output_scores": True, "return_dict_in_generate": True},
    "beam": {"num_beams": 2},
}


@unittest.skipUnless(importlib.util.find_spec("transformers"), "it needs transformers")
class GenerateTest(CoreTest):
    def test_each_way_of_decoding_passes_and_sees_a_norms_epsilon(self):
        for name, options in WAYS.items():
            with self.subTest(name):
                self.path = self.folder / name
                self.assertTrue(decodes(self.record(llama(**options), [torch.bfloat16]).tensors))
                self.verdict("ok", llama(**options), torch.bfloat16)
                result = self.verdict("math", llama(eps=0.1, **options), torch.bfloat16)
                self.assertEqual(result.culprit, "model.layers.0.input_layernorm")
                self.assertIn("modeling_llama.py:", result.location)
