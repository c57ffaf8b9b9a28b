"""The GPT's settings."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_type_hints

from goldens.models.checks import check_flag, check_probability, check_size
from goldens.models.flat_yaml import read_settings


@dataclass(frozen=True)
class GPTConfig:
    """The shape of a `GPT`. Every field is required.

    Args:
        vocab_size: The number of token ids.
        seq_len: The length of the longest input.
        d_model: The width of the residual stream.
        d_ffn: The width inside each SwiGLU layer.
        d_qkv: The width of one attention head.
        n_heads: The number of heads in a block.
        n_layers: The number of blocks.
        attn_dropout: The dropout probability of the attention weights.
        dropout: The dropout probability after the embeddings, attention and SwiGLU.
        tie_weights: Whether the head shares the token embedding's matrix.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A size is below 1, or a probability is outside 0 to 1.

    Example:
        >>> config = GPTConfig(
        ...     vocab_size=256, seq_len=16, d_model=32, d_ffn=48, d_qkv=8, n_heads=4, n_layers=2,
        ...     attn_dropout=0.0, dropout=0.1, tie_weights=False,
        ... )
        >>> config.n_heads * config.d_qkv
        32
    """

    vocab_size: int
    seq_len: int
    d_model: int
    d_ffn: int
    d_qkv: int
    n_heads: int
    n_layers: int
    attn_dropout: float
    dropout: float
    tie_weights: bool

    def __post_init__(self) -> None:
        checks = {int: check_size, float: check_probability, bool: check_flag}
        for name, kind in get_type_hints(GPTConfig).items():
            checks[kind](name, getattr(self, name))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "GPTConfig":
        """Read a config from a YAML file that has one `key: value` line for each field.

        Args:
            path: A file of at most 65,536 characters, in UTF-8, UTF-16 or UTF-32.

        Raises:
            OSError: The file cannot be opened.
            ValueError: The file is not valid YAML, a key is unknown, missing or repeated, or a value is not valid.
                The message names the file.

        Example:
            >>> GPTConfig.from_yaml("data/configs/tiny.yaml").n_layers
            2
        """
        settings = read_settings(Path(path), get_type_hints(cls))
        try:
            return cls(**settings)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
