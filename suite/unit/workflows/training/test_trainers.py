"""Trainers that own their loop, as training cases."""

import importlib.util
import logging
import unittest
import warnings

import torch
from torch import nn

import goldens
from suite.unit.support.cases import CoreTest

HALF_AND_WIDE = [torch.float32, torch.bfloat16]


def installed(*names):
    return unittest.skipUnless(all(map(importlib.util.find_spec, names)), f"it needs {' and '.join(names)}")


@installed("transformers", "accelerate")
class TransformersTrainerTest(CoreTest):
    def case(self, **changes):
        import transformers

        def model():
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))

        def loop(model, lane):
            rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (12, 6))]
            settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
            arguments = transformers.TrainingArguments(
                str(self.folder), max_steps=3, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings | changes
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=rows)
            trainer.remove_callback(transformers.PrinterCallback)
            return trainer.train().training_loss

        return goldens.Case("Trainer", model, loop=loop)

    def test_it_records_passes_and_fails_at_the_right_stage(self):
        golden = self.record(self.case(), HALF_AND_WIDE)
        self.assertEqual(golden.truth, "fp64")
        self.assertIn("3 optimiser steps", str(self.recording))
        self.passes(self.case(optim="adamw_torch"), HALF_AND_WIDE)
        result = self.verdict("math", self.case(lr_scheduler_type="constant"))
        self.assertEqual((result.step, result.stage), (1, "hyperparameters"))


@installed("lightning")
class LightningTest(CoreTest):
    def case(self, clip=0.1):
        import lightning

        class Regression(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

            def training_step(self, batch):
                loss = (self.net(batch) - batch.sum(-1, keepdim=True)).square().mean()
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.01)

        def loop(model, lane):
            quiet = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            trainer = lightning.Trainer(
                accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=clip, **quiet
            )
            trainer.fit(model, torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True))

        return goldens.Case("Lightning", Regression, loop=loop)

    def test_it_records_passes_and_fails_at_the_right_stage(self):
        logging.disable(logging.INFO)
        self.addCleanup(logging.disable, logging.NOTSET)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            golden = self.record(self.case(), HALF_AND_WIDE)
            self.assertEqual(golden.truth, "fp64")
            self.assertIn("3 optimiser steps", str(self.recording))
            self.passes(self.case(), HALF_AND_WIDE)
            result = self.verdict("math", self.case(clip=0.2))
        self.assertEqual((result.step, result.stage), (0, "gradients"))
