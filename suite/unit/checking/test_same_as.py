"""`same_as=` holds another model to a case's golden."""

import importlib.util
import unittest
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import goldens
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import WIDE, small_case, small_net

WIDTH, HEADS, GROUPS, SIZE = 32, 4, 2, 8


def never():
    raise AssertionError("the original was built")


class Layer(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv, self.out = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE, False), nn.Linear(WIDTH, WIDTH, False)
        self.gate_up, self.down = nn.Linear(WIDTH, 96, False), nn.Linear(48, WIDTH, False)

    def forward(self, x, cos, sin):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, SIZE)).transpose(1, 2)
        q, k, v = heads.split([HEADS, GROUPS, GROUPS], 1)
        q, k = (t * cos + torch.cat([-t[..., SIZE // 2 :], t[..., : SIZE // 2]], -1) * sin for t in (q, k))
        k, v = (t.repeat(1, 2, 1, 1) if self.bug else t.repeat_interleave(2, 1) for t in (k, v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Port(nn.Module):
    def __init__(self, wrong_layer=None):
        super().__init__()
        self.embed, self.norm, self.head = (
            nn.Embedding(64, WIDTH, 0),
            nn.RMSNorm(WIDTH, 1e-6),
            nn.Linear(WIDTH, 64, False),
        )
        self.layers = nn.ModuleList(Layer(index == wrong_layer) for index in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        angles = torch.outer(torch.arange(tokens.shape[1]), 1e4 ** (-torch.arange(0, SIZE, 2) / SIZE)).repeat(1, 2)
        for layer in self.layers:
            x = layer(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return self.head(self.norm(x))


def port_weights(theirs):
    def joined(layer, *names):
        return torch.cat([theirs[f"model.layers.{layer}.{name}.weight"] for name in names])

    parts = {
        "norm1": ["input_layernorm"],
        "norm2": ["post_attention_layernorm"],
        "qkv": [f"self_attn.{part}_proj" for part in "qkv"],
        "out": ["self_attn.o_proj"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    ends = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    ours = {f"layers.{n}.{name}.weight": joined(n, *names) for n in range(2) for name, names in parts.items()}
    return ours | {f"{name}.weight": theirs[f"{old}.weight"] for name, old in ends.items()}


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
class LlamaPortTest(CoreTest):
    def test_a_port_is_blamed_by_value_without_the_original(self):
        import transformers

        sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
        config = transformers.LlamaConfig(
            **sizes, num_attention_heads=HEADS, num_key_value_heads=GROUPS, pad_token_id=0
        )
        llama = goldens.Case(
            "Llama",
            lambda: transformers.LlamaForCausalLM(config),
            lambda: {"input_ids": torch.randint(8, (2, 12))},
            outputs=lambda output, inputs: output.logits,
        )
        dtypes = [*WIDE, torch.bfloat16]
        self.record(llama, dtypes)

        def port(wrong_layer=None, **options):
            inputs = options.pop("inputs", lambda: torch.randint(8, (2, 12)))
            return goldens.Case("Port", partial(Port, wrong_layer), inputs, weight_map=port_weights, **options)

        gone = replace(llama, model=never)
        self.passes(port(same_as=gone), dtypes)
        self.assertTrue(goldens.check(port(same_as=gone), self.path, dtype=torch.bfloat16).segmented)
        for layer in range(2):
            result = self.verdict("math", port(layer, same_as=gone))
            self.assertEqual((result.culprit, result.operation), (f"layers.{layer}", "repeat"), str(result))
            self.assertIn("t.repeat(1, 2, 1, 1)", str(result))
            self.assertNotIn("goldens.record", str(result))


def normed():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())


class SameAsTest(CoreTest):
    def test_running_statistics_come_without_the_original(self):
        for train in (False, True):
            self.record(small_case(normed, train=train), force=True)
            gone = small_case(never, train=train)
            self.passes(small_case(lambda: nn.Sequential(normed()), train=train, same_as=gone, name="Port"))

    def test_kept_and_constrained_weights_come_from_the_original(self):
        def constrained():
            return nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))

        for original in (small_case(weights="keep"), small_case(constrained)):
            self.record(original, force=True)

            def other(build=original.model):
                torch.rand(3)  # Its own initial weights differ.
                return build()

            self.passes(replace(original, name="Port", model=other, same_as=original))

    def test_one_row_at_a_time_without_gradients(self):
        class Rows(nn.Sequential):
            def forward(self, x):
                return torch.cat([nn.Sequential.forward(self, row) for row in x.split(1)])

        self.record(small_case())
        rows = partial(small_case, name="Rows", gradients="none", same_as=small_case(never))
        self.passes(rows(lambda: Rows(*small_net())))
        wrong = self.verdict("math", rows(lambda: Rows(*small_net(1e-3))))
        self.assertIsNone(wrong.location, "no value of one row is known, so the first new one shows nothing")
        self.verdict("setup", rows(lambda: Rows(*small_net()), inputs=lambda: torch.rand(4, 8)))
        self.verdict("setup", rows(lambda: Rows(*small_net()), seed=1))

    def test_recording_it_writes_nothing(self):
        port = small_case(lambda: small_net(1e-3), name="Port", same_as=small_case())
        with self.assertRaisesRegex(goldens.GoldenError, "Small has no golden"):
            goldens.check(port, self.path)
        self.record(small_case())
        before = self.path.read_bytes()
        self.assertEqual(goldens.record(port, self.path, force=True).status, "unchanged")
        self.assertEqual(self.path.read_bytes(), before)

    def test_bad_declarations(self):
        port = small_case(name="Port", same_as=small_case())
        for options, message in (
            ({"same_as": "Small"}, "another Case"),
            ({"same_as": port}, "Use same_as=Small"),
            ({"same_as": small_case(), "renamed": {"a": "b"}}, "weight_map"),
        ):
            with self.assertRaisesRegex(goldens.GoldenError, message):
                small_case(**options)
