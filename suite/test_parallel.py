"""The built-in models on two ranks, against the goldens of one process."""

import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import goldens
from goldens.distributed import DDP, FSDP2, TensorParallel
from goldens.models import GPTEmbedding, TransformerConfig
from suite.tasks import TINY_CONFIG, tiny_gpt

GPT_PLAN = {
    "blocks.*.attn.[qkv]_proj": ColwiseParallel(),
    "blocks.*.attn.out_proj": RowwiseParallel(),
    "blocks.*.ffn.gate_proj": ColwiseParallel(),
    "blocks.*.ffn.up_proj": ColwiseParallel(),
    "blocks.*.ffn.down_proj": RowwiseParallel(),
}
VOCABULARY_PLAN = {"word_embeddings": RowwiseParallel(input_layouts=Replicate())}


class ParallelGPT(goldens.GoldenCase, budget=50_000, parallel=[DDP(), FSDP2(["blocks.*"]), TensorParallel(GPT_PLAN)]):
    def model(self):
        return tiny_gpt()

    def inputs(self):  # Three sequences, so the ranks' shares are uneven.
        return torch.randint(0, TINY_CONFIG.vocab_size, (3, TINY_CONFIG.seq_len))


class ParallelEmbedding(goldens.GoldenCase, parallel=[TensorParallel(VOCABULARY_PLAN), DDP()]):
    def model(self):
        return GPTEmbedding(TransformerConfig(hidden_size=12), vocab_size=100, max_sequence_length=4)

    def inputs(self):
        tokens = torch.randint(4, 100, (3, 4))
        tokens[0] = torch.tensor([49, 50, 99, 49])  # The ends of the ranks' shards.
        return {"input_ids": tokens, "position_ids": torch.randperm(4)[None]}
