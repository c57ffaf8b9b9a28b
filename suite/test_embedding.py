import torch

import goldens
from goldens.export import C, OnnxRuntime, TorchExport, WebGPU
from goldens.models import GPTEmbedding, TransformerConfig


class Tables(goldens.GoldenCase):
    def model(self):
        return GPTEmbedding(TransformerConfig(hidden_size=12), vocab_size=100, max_sequence_length=4)


def ids():
    # Tokens are never valid positions, so swapped arguments cannot pass. One token repeats, so gradients add up.
    tokens = torch.randint(4, 100, (3, 4))
    tokens[2, 0] = tokens[0, 1]
    return {"input_ids": tokens, "position_ids": torch.stack([torch.randperm(4) for _ in range(3)])}


class Embedding(Tables, backends=[TorchExport(), OnnxRuntime(), C(), WebGPU()]):
    def inputs(self):
        return ids()


class EmbeddingTraining(Tables, train=True):
    def inputs(self):
        return ids()

    def loss(self, output, inputs):
        return output.cumsum(0).square().mean()
