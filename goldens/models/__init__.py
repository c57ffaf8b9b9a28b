"""The built-in models: usable alone, and each protected by goldens."""

from goldens.models.config import GPTConfig
from goldens.models.embedding import GPTEmbedding, TransformerConfig
from goldens.models.gpt import GPT
from goldens.models.mlp import MLP

__all__ = ["GPT", "MLP", "GPTConfig", "GPTEmbedding", "TransformerConfig"]
