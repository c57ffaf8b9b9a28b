from dataclasses import replace

import torch

import goldens
from goldens.export import C, OnnxRuntime, TorchExport, WebGPU
from goldens.models import GPT
from suite.tasks import TINY_CONFIG

# The whole logits fit; large gradients are sketched, which keeps the repository small.
BUDGET = 100_000


def tokens(length=TINY_CONFIG.seq_len):
    return torch.randint(0, TINY_CONFIG.vocab_size, (2, length))


class TinyGPT(goldens.GoldenCase, budget=BUDGET):
    def model(self):
        return GPT(TINY_CONFIG)


class GPTLogits(TinyGPT, autocast=True, backends=[TorchExport(), OnnxRuntime(), C(), WebGPU()]):
    def inputs(self):
        return tokens()


class GPTLoss(TinyGPT, variants={"untied": False, "tied": True}):
    def model(self):
        return GPT(replace(TINY_CONFIG, tie_weights=self.variant))

    def inputs(self):
        targets = tokens(13)
        targets[0, :4] = -100
        return tokens(13), targets


class GPTTraining(TinyGPT, train=True):
    """Both kinds of dropout are on."""

    def inputs(self):
        return tokens()

    def loss(self, output, inputs):
        return torch.nn.functional.cross_entropy(output[:, :-1].flatten(0, 1), inputs[0][:, 1:].flatten())


class GPTCompiled(TinyGPT, compile="default", dtypes=[torch.float32], timing={"cpu fp32": 1.0, "cuda fp32": None}):
    """Compiled code gives eager's numbers, and is not slower. Each dtype would cost another compilation."""

    def inputs(self):
        return tokens()


class GPTAutotuned(
    TinyGPT,
    compile="max-autotune",
    devices=["cuda"],
    dtypes=[torch.float32, torch.float16],
    timing={"cuda fp32": None, "cuda fp16": None},
):
    """Triton's matrix products, replayed as CUDA graphs. The reference lets it be recorded without a GPU."""

    def reference(self):
        return self.model()

    def inputs(self):
        return tokens()
