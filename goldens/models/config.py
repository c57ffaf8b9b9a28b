"""The GPT's settings."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_type_hints

from goldens.models.checks import check_flag, check_probability, check_size
from goldens.models.flat_yaml import read_settings


@dataclass(frozen=True)
class GPTConfig:
    """The shape of a GPT. `d_qkv` is the width of one head."""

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
        """Read a file that sets every field once. Any fault in it is a ValueError that names the file."""
        settings = read_settings(Path(path), get_type_hints(cls))
        try:
            return cls(**settings)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
