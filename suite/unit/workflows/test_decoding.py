"""Models that choose tokens, one after another."""

import importlib.util
import unittest
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import goldens
from goldens.numerics.summary import Summary
from goldens.report.tokens import describe_tokens
from goldens.spec.decoding import decodes, is_scores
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


def decoder(choose=lambda scores: scores.argmax(-1, keepdim=True), cached=False, stale=False, **changes):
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

    def test_recording_says_so_if_the_scores_cannot_be_seen(self):
        def in_numpy(scores):
            return torch.from_numpy(scores.detach().double().numpy().argmax(-1)[:, None])

        self.assertFalse(decodes(self.record(decoder(in_numpy)).tensors))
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
