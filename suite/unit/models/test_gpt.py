import dataclasses
import math
import unittest

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from goldens.models import GPT, GPTConfig
from suite.unit.models.test_config import CONFIGS


def tiny(**changes):
    torch.manual_seed(0)
    return GPT(dataclasses.replace(GPTConfig.from_yaml(CONFIGS / "tiny.yaml"), **changes))


def written_out(model, tokens):
    """The GPT from its definition, with no fused operation."""
    weights, config, length = model.state_dict(), model.config, tokens.shape[1]
    future = torch.ones(length, length, dtype=torch.bool).triu(1)

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + (weights[f"{name}.bias"] if ".ffn." in name else 0)

    x = weights["token_embedding.weight"][tokens] + weights["position_embedding.weight"][:length]
    for block in (f"blocks.{index}" for index in range(config.n_layers)):
        parts = (linear(norm(x), f"{block}.attn.{part}_proj").split(config.d_qkv, -1) for part in "qkv")
        heads = [
            (q @ k.mT / math.sqrt(config.d_qkv)).masked_fill(future, -math.inf).softmax(-1) @ v
            for q, k, v in zip(*parts, strict=True)
        ]
        x = x + linear(torch.cat(heads, -1), f"{block}.attn.out_proj")
        gate, up = (linear(norm(x), f"{block}.ffn.{part}_proj") for part in ("gate", "up"))
        x = x + linear(gate * gate.sigmoid() * up, f"{block}.ffn.down_proj")
    return linear(norm(x), "head")


class GPTTest(unittest.TestCase):
    def setUp(self):
        self.tokens, self.targets = torch.randint(256, (2, 3, 16), generator=torch.Generator().manual_seed(1))

    def test_logits_follow_the_definition_at_any_length(self):
        model = tiny(d_qkv=6).double().eval()  # The heads need not add up to d_model.
        for length in (1, 7, 16):
            tokens = self.tokens[:, :length]
            assert_close(model(tokens), written_out(model, tokens), rtol=0, atol=1e-12)

    def test_medium_parameter_count(self):
        with torch.device("meta"):
            model = GPT(GPTConfig.from_yaml(CONFIGS / "medium.yaml"))
        self.assertEqual(sum(parameter.numel() for parameter in model.parameters()), 504_080_384)

    def test_loss_ignores_minus_100(self):
        model = tiny().double().eval()
        self.targets[:, ::3] = -100
        kept = self.targets != -100
        expected = -model(self.tokens).log_softmax(-1)[kept].gather(1, self.targets[kept][:, None]).mean()
        assert_close(model(self.tokens, self.targets), expected, rtol=1e-12, atol=0)

    def test_fp16_loss_survives_a_large_batch_and_large_activations(self):
        model = tiny(n_layers=1, d_model=8, d_ffn=8, n_heads=1, vocab_size=64).eval()
        torch.nn.init.normal_(model.token_embedding.weight, std=1000)
        tokens, targets = torch.randint(64, (2, 1200, 16))
        expected = model(tokens, targets)
        self.assertGreater(expected * tokens.numel(), torch.finfo(torch.float16).max)
        assert_close(model.half()(tokens, targets), expected, rtol=1e-3, atol=0)

    def test_tied_weights_are_one_parameter_with_both_gradients(self):
        tied, untied = tiny(tie_weights=True).double().eval(), tiny().double().eval()
        self.assertIs(tied.head.weight, tied.token_embedding.weight)
        untied.load_state_dict(tied.state_dict())
        for model in (tied, untied):
            model(self.tokens, self.targets).backward()
        assert_close(tied.head.weight.grad, untied.head.weight.grad + untied.token_embedding.weight.grad)

    def test_each_dropout_acts_in_training_only(self):
        expected = tiny(attn_dropout=0, dropout=0).train()(self.tokens)
        for only in ({"attn_dropout": 0.5, "dropout": 0}, {"attn_dropout": 0, "dropout": 0.5}):
            with self.subTest(**only):
                model = tiny(**only)
                self.assertTrue(torch.equal(model.eval()(self.tokens), expected))
                self.assertGreater((model.train()(self.tokens) - expected).abs().max(), 0.1)

    def test_compiles_whole_and_matches_eager(self):
        model = tiny(n_layers=1).eval()
        graphs = []
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        results = []
        for run in (compiled, model):
            loss = run(self.tokens, self.targets)
            results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        self.assertEqual(len(graphs), 1)
        assert_close(*results, rtol=1e-5, atol=1e-9)

    def test_exports(self):
        model = tiny(n_layers=1).eval()
        exported = torch.export.export(model, (self.tokens,)).module()
        assert_close(exported(self.targets), model(self.targets))

    def test_bad_shapes_are_named(self):
        model = tiny()
        with self.assertRaisesRegex(ValueError, "17 tokens exceed seq_len=16"):
            model(F.pad(self.tokens, (0, 1)))
        with self.assertRaisesRegex(ValueError, r"\[batch, length\]"):
            model(self.tokens[0])
        with self.assertRaisesRegex(ValueError, "targets must have"):
            model(self.tokens, self.targets.T)
