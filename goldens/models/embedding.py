"""Word and position embeddings, sequence first."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from goldens.models.checks import check_flag, check_probability, check_size


@dataclass
class TransformerConfig:
    """The settings of a `GPTEmbedding`.

    Args:
        hidden_size: The width of both embedding tables.
        hidden_dropout: The dropout probability of their sum.
        init_method_std: The standard deviation of the tables' initial values.
        fp32_residual_connection: Whether an fp16 or bf16 module returns fp32.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range.

    Example:
        >>> TransformerConfig(hidden_size=12).hidden_dropout
        0.1
    """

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
    """The sum of a word and a position embedding, followed by dropout. The interface follows Megatron's.

    Args:
        config: The width, the dropout and the initial values' spread.
        vocab_size: The number of token ids.
        max_sequence_length: The number of positions.

    Raises:
        TypeError: A size is not a whole number.
        ValueError: A size is below 1.

    Example:
        >>> embedding = GPTEmbedding(TransformerConfig(hidden_size=12), vocab_size=100, max_sequence_length=4)
        >>> embedding(torch.tensor([[7, 42, 9]]), torch.tensor([[0, 1, 2]])).shape
        torch.Size([3, 1, 12])
    """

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
        """Embed a batch, and return it sequence first.

        Args:
            input_ids: Token ids, `[batch, sequence]`, on any device.
            position_ids: Positions in the same shape, or `[1, sequence]` for the whole batch.

        Returns:
            A contiguous `[sequence, batch, hidden]` tensor on the module's device.

        Raises:
            ValueError: The ids have other shapes.
        """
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
        """Set both embedding tables to zero, in place."""
        nn.init.zeros_(self.word_embeddings.weight)
        nn.init.zeros_(self.position_embeddings.weight)
