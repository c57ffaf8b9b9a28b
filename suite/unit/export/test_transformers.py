"""Models written by others export to C, and are as close to fp64 as eager torch."""

import copy
import importlib.util
import unittest

import torch

from suite.unit.export.support import STRICT_C, assert_as_accurate, normal, run, widened


class Tensors(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).to_tuple()


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs: pip install transformers")
class ThroughC(unittest.TestCase):
    def passes(self, model, *inputs):
        # Initial gains of 1 and biases and means of 0 would hide a mix-up between them.
        for number, (name, tensor) in enumerate(model.state_dict().items()):
            if tensor.dim() > 1:
                tensor.copy_(normal(*tensor.shape, seed=number) / tensor[0].numel() ** 0.5)
            elif tensor.is_floating_point():
                tensor.copy_(normal(*tensor.shape, seed=number) / 10 + name.endswith(("weight", "var")))
        model = Tensors(model).eval()
        with torch.no_grad():
            eager, truth = model(*inputs), copy.deepcopy(model).double()(*widened(inputs))
        for tensors in zip(run(STRICT_C, model, *inputs), eager, truth, strict=True):
            assert_as_accurate(self, *tensors)

    def test_resnet(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
        self.passes(ResNetForImageClassification(config), normal(2, 3, 32, 32))

    def test_bert(self):
        from transformers import BertConfig, BertModel

        config = BertConfig(
            vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
        )
        mask = torch.arange(12) < torch.tensor([[12], [7]])
        self.passes(BertModel(config), (normal(2, 12).abs() * 1000).long() % 100, mask.long())
