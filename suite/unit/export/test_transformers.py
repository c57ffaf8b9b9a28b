"""Models written by others export to C and pass the goldens that eager torch recorded."""

import importlib.util
import tempfile
import unittest
from pathlib import Path

import torch

import goldens
from suite.unit.export.support import STRICT_C, needing


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs: pip install transformers")
class ThroughC(unittest.TestCase):
    def passes(self, case):
        with tempfile.TemporaryDirectory() as folder, needing("c"):
            path = Path(folder, "case.h5")
            goldens.record(case, path, dtypes=(torch.float64, torch.float32))
            result = goldens.check(case, path, backend=STRICT_C)
        self.assertTrue(result.ok, str(result))

    def test_resnet(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
        self.passes(
            goldens.Case(
                "ResNet", model=lambda: ResNetForImageClassification(config), inputs=lambda: torch.randn(2, 3, 32, 32)
            )
        )

    def test_bert(self):
        from transformers import BertConfig, BertModel

        def inputs():
            mask = torch.arange(12) < torch.tensor([[12], [7]])
            return {"input_ids": torch.randint(0, 100, (2, 12)), "attention_mask": mask.long()}

        config = BertConfig(
            vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
        )
        self.passes(goldens.Case("BERT", model=lambda: BertModel(config), inputs=inputs))
