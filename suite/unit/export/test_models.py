"""Whole models through the back ends."""

import copy
import unittest
from pathlib import Path

import torch

from goldens.export import OnnxRuntime, TorchExport, WebGPU
from goldens.models import GPT, MLP, GPTConfig, GPTEmbedding, TransformerConfig
from suite.unit.export.support import STRICT_C, assert_as_accurate, normal, run, widened

TINY = Path(__file__).parents[3] / "data" / "configs" / "tiny.yaml"


class BuiltInModels(torch.nn.Module):
    """All three in one module, so that each back end traces once."""

    def __init__(self):
        super().__init__()
        self.gpt = GPT(GPTConfig.from_yaml(TINY))
        self.embedding = GPTEmbedding(TransformerConfig(hidden_size=12), vocab_size=100, max_sequence_length=16)
        self.mlp = MLP([20, 40, 24, 9])
        for number, parameter in enumerate(self.parameters()):
            parameter.data = normal(*parameter.shape, seed=number) / parameter.shape[-1] ** 0.5

    def forward(self, tokens, positions, x):
        return self.gpt(tokens), self.embedding(tokens, positions), self.mlp(x)


class BuiltIn(unittest.TestCase):
    def check(self, backend):
        model = BuiltInModels().eval()
        tokens = (normal(2, 16).abs() * 1000).long() % 100
        inputs = [tokens, tokens.flip(1) % 16, normal(3, 5, 20)]
        results = run(backend, model, *inputs)
        with torch.no_grad():
            eager, truth = model(*inputs), copy.deepcopy(model).double()(*widened(inputs))
        for name, *tensors in zip(("GPT", "embedding", "MLP"), results, eager, truth, strict=True):
            with self.subTest(name):
                self.assertGreater(tensors[-1].norm(), 1)
                assert_as_accurate(self, *tensors)

    def test_torch_export(self):
        self.check(TorchExport())

    def test_onnx(self):
        self.check(OnnxRuntime())

    def test_c(self):
        self.check(STRICT_C)

    def test_webgpu(self):
        self.check(WebGPU())
