"""Word and position embeddings, sequence first."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from goldens.models.checks import check_flag, check_probability, check_size


@dataclass
class TransformerConfig:
    hidden_size: int
    hidden_dropout: float = 0.1
    init_method_std: float = 0.02
    fp32_residual_connection: bool = False

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        check_probability("hidden_dropout", self.hidden_dropout)
        check_flag("fp32_residual_connection", self.fp32_residual_connection)
        if not 0 <= self.init_method_std < math.inf:
            raise ValueError(f"init_method_std must be finite and not negative, not {self.init_method_std}")


class GPTEmbedding(nn.Module):
    """The sum of a word and a position embedding, then dropout."""

    def __init__(self, config: TransformerConfig, vocab_size: int, max_sequence_length: int) -> None:
        super().__init__()
        check_size("vocab_size", vocab_size)
        check_size("max_sequence_length", max_sequence_length)
        self.config = config
        self.vocab_size = vocab_size
        self.max_sequence_length = max_sequence_length
        self.word_embeddings = nn.Embedding(vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(max_sequence_length, config.hidden_size)
        self.embedding_dropout = nn.Dropout(config.hidden_dropout)
        nn.init.normal_(self.word_embeddings.weight, std=config.init_method_std)
        nn.init.normal_(self.position_embeddings.weight, std=config.init_method_std)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Take ids `[batch, sequence]` and return contiguous `[sequence, batch, hidden]` on the module's device."""
        if input_ids.dim() != 2 or position_ids.shape not in (input_ids.shape, (1, input_ids.shape[1])):
            raise ValueError(
                "input_ids must be [batch, sequence], and position_ids the same or [1, sequence], "
                f"not {list(input_ids.shape)} and {list(position_ids.shape)}"
            )
        device = self.position_embeddings.weight.device
        if input_ids.device != device or position_ids.device != device:
            input_ids, position_ids = input_ids.to(device), position_ids.to(device)
        summed = self.word_embeddings(input_ids) + self.position_embeddings(position_ids)
        summed = summed.transpose(0, 1).contiguous()
        if self.config.fp32_residual_connection and summed.dtype != torch.float64:
            summed = summed.float()
        return self.embedding_dropout(summed)

    def zero_parameters(self) -> None:
        nn.init.zeros_(self.word_embeddings.weight)
        nn.init.zeros_(self.position_embeddings.weight)
