"""A decoder-only transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from goldens.models.config import GPTConfig

IGNORED_TARGET = -100


def _norm(width: int) -> nn.RMSNorm:
    # torch's default epsilon depends on the dtype, which would make each dtype another function.
    return nn.RMSNorm(width, eps=1e-6, elementwise_affine=False)


class CausalAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.d_qkv = config.d_qkv
        self.attn_dropout = config.attn_dropout
        width = config.n_heads * config.d_qkv
        self.q_proj = nn.Linear(config.d_model, width, bias=False)
        self.k_proj = nn.Linear(config.d_model, width, bias=False)
        self.v_proj = nn.Linear(config.d_model, width, bias=False)
        self.out_proj = nn.Linear(width, config.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self._heads(self.q_proj(x)), self._heads(self.k_proj(x)), self._heads(self.v_proj(x))
        dropout = self.attn_dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        # The count is inferred: under tensor parallelism a rank holds only some of the heads.
        return x.unflatten(2, (-1, self.d_qkv)).transpose(1, 2)


class SwiGLU(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.d_model, config.d_ffn)
        self.up_proj = nn.Linear(config.d_model, config.d_ffn)
        self.down_proj = nn.Linear(config.d_ffn, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attn_norm = _norm(config.d_model)
        self.attn = CausalAttention(config)
        self.ffn_norm = _norm(config.d_model)
        self.ffn = SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x)))
        return x + self.dropout(self.ffn(self.ffn_norm(x)))


class GPT(nn.Module):
    """A decoder-only transformer: token and position embeddings, then pre-norm blocks of attention and SwiGLU.

    Args:
        config: The model's shape. It is kept as `model.config`.

    Example:
        >>> model = GPT(GPTConfig.from_yaml("data/configs/tiny.yaml"))
        >>> tokens = torch.randint(0, 256, (2, 16))
        >>> model(tokens).shape
        torch.Size([2, 16, 256])
        >>> loss = model(tokens[:, :-1], targets=tokens[:, 1:])
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.position_embedding = nn.Embedding(config.seq_len, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = _norm(config.d_model)
        self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        # At torch's default of 1, a tied head would start with a saturated softmax.
        nn.init.normal_(self.token_embedding.weight, std=0.02)
        nn.init.normal_(self.position_embedding.weight, std=0.02)
        if config.tie_weights:
            self.head.weight = self.token_embedding.weight

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the logits or, given `targets`, their mean cross-entropy.

        Args:
            tokens: Token ids, `[batch, length]`.
            targets: The id to predict at each position, in the same shape. They are not shifted. Positions that hold
                -100 are left out of the loss.

        Returns:
            Logits `[batch, length, vocab_size]`, or a scalar loss. An fp16 or bf16 model returns its loss in fp32.

        Raises:
            ValueError: `tokens` is not 2-D or is longer than `seq_len`, or `targets` has another shape.
        """
        self._check_shapes(tokens, targets)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.token_embedding(tokens) + self.position_embedding(positions))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits
        if logits.dtype in (torch.float16, torch.bfloat16):
            logits = logits.float()  # The sum over a large batch would overflow fp16.
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED_TARGET)

    def _check_shapes(self, tokens: Tensor, targets: Tensor | None) -> None:
        if tokens.dim() != 2:
            raise ValueError(f"tokens must be [batch, length], not {list(tokens.shape)}")
        if tokens.shape[1] > self.config.seq_len:
            raise ValueError(f"{tokens.shape[1]} tokens exceed seq_len={self.config.seq_len}: crop them, or raise it")
        if targets is not None and targets.shape != tokens.shape:
            raise ValueError(f"targets must have the tokens' shape {list(tokens.shape)}, not {list(targets.shape)}")
