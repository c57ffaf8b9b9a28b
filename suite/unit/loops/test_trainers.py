"""The examples of docs/training.md: a plain loop, and trainers that own theirs."""

import contextlib
import importlib.util
import io
import logging
import re
import unittest
import warnings
from pathlib import Path

import torch
from torch import nn

import goldens
from goldens.harness.cases.classes import declared_by
from suite.unit.support.cases import CoreTest

PAGE = (Path(__file__).parents[3] / "docs" / "training.md").read_text(encoding="utf-8")
HALF_AND_WIDE = [torch.float32, torch.bfloat16]


def installed(*names):
    return unittest.skipUnless(all(map(importlib.util.find_spec, names)), f"it needs {' and '.join(names)}")


class ExampleTest(CoreTest):
    def example(self, name, edit=("", ""), **given):
        """The page's class of this name. `given` holds the names that the page leaves to the reader."""
        source = re.search(rf"^class {name}\(.*?(?=```)", PAGE, re.DOTALL | re.MULTILINE)[0]
        self.assertLessEqual(len(source.splitlines()), 15)
        names = {"__name__": __name__, "goldens": goldens, "torch": torch, "nn": nn, **given}
        exec(PAGE[: PAGE.index(source)].rpartition("```python\n")[2], names)  # What its block has above it.
        exec(source.replace(*edit), names)
        return names[name]

    def case(self, *arguments, **given):
        return declared_by(self.example(*arguments, **given))[0].case


class PlainLoopTest(ExampleTest):
    def test_it_passes_in_another_form_and_fails_as_shown(self):
        self.record(self.case("Finetune"), HALF_AND_WIDE)
        self.passes(self.case("Accumulated", Finetune=self.example("Finetune")), HALF_AND_WIDE)
        result = self.verdict("math", self.case("Finetune", ("lr=0.01", "lr=0.005")))
        self.assertIn("\n".join(str(result).splitlines()[:2]), PAGE)


@installed("transformers", "accelerate")
class TransformersTrainerTest(ExampleTest):
    def trainer(self, edit=("", ""), **changes):
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
        return self.case(
            "WithTrainer",
            edit,
            transformers=transformers,
            CONFIG=transformers.LlamaConfig(vocab_size=32, **sizes),
            SETTINGS=settings | {"output_dir": str(self.folder), "disable_tqdm": True} | changes,
            dataset=lambda: [{"input_ids": row, "labels": row} for row in torch.randint(32, (12, 6))],
        )

    def test_it_records_passes_and_fails_at_the_right_stage(self):
        with contextlib.redirect_stdout(io.StringIO()):
            self.assertEqual(self.record(self.trainer(), HALF_AND_WIDE).truth, "fp64")
            self.assertIn("3 optimiser steps", str(self.recording))
            self.passes(self.trainer(optim="adamw_torch"), HALF_AND_WIDE)
            result = self.verdict("math", self.trainer(lr_scheduler_type="constant"))
            self.assertEqual((result.step, result.stage), (1, "hyperparameters"))
            result = self.verdict("structure", self.trainer(("self.lane.half", "False")), torch.bfloat16)
            self.assertIn("no longer runs under autocast", str(result))


@installed("lightning")
class LightningTest(ExampleTest):
    def trainer(self, clip=0.1):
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

        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        return self.case(
            "WithLightning",
            lightning=lightning,
            MyLightningModule=Regression,
            SETTINGS=quiet | {"accumulate_grad_batches": 2, "gradient_clip_val": clip},
            loader=lambda: torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True),
        )

    def test_it_records_passes_and_fails_at_the_right_stage(self):
        logging.disable(logging.INFO)
        self.addCleanup(logging.disable, logging.NOTSET)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.assertEqual(self.record(self.trainer(), HALF_AND_WIDE).truth, "fp64")
            self.assertIn("3 optimiser steps", str(self.recording))
            self.passes(self.trainer(), HALF_AND_WIDE)
            result = self.verdict("math", self.trainer(clip=0.2))
        self.assertEqual((result.step, result.stage), (0, "gradients"))
