"""Models of diffusers, built small: each class's arguments, and its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def image(channels: int = 4, size: int = 16) -> Tensor:
    return torch.randn(2, channels, size, size)


def steps() -> Tensor:
    return torch.randint(1000, (2,))


def places() -> tuple[Tensor, Tensor]:
    return torch.randint(4, (9, 3)).float(), torch.zeros(5, 3)


blocks = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
unet = blocks | {"sample_size": 16, "in_channels": 4, "out_channels": 4}
coder = blocks | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
heads = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2}
text = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
DIFFUSERS: dict[str, tuple[dict[str, Any], Callable[[], Any]]] = {
    "UNet2DModel": (
        unet
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        lambda: (image(), steps()),
    ),
    "UNet2DConditionModel": (
        unet
        | {
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "cross_attention_dim": 16,
        },
        lambda: (image(), steps(), torch.randn(2, 5, 16)),
    ),
    "AutoencoderKL": (coder, lambda: image(3)),
    "VQModel": (coder, lambda: image(3)),
    "DiTTransformer2DModel": (heads | {"sample_size": 8}, lambda: (image(size=8), steps(), steps())),
    "SD3Transformer2DModel": (
        heads | text | {"sample_size": 8, "caption_projection_dim": 32, "out_channels": 4},
        lambda: (image(size=8), torch.randn(2, 5, 16), torch.randn(2, 16), steps()),
    ),
    "PixArtTransformer2DModel": (
        heads
        | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16, "use_additional_conditions": False},
        lambda: (image(size=8), torch.randn(2, 5, 16), steps()),
    ),
    "FluxTransformer2DModel": (
        heads | text | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
        lambda: (*(torch.randn(2, *size) for size in ((9, 4), (5, 16), (16,))), torch.rand(2), *places()),
    ),
    "AutoencoderTiny": (
        {f"{side}coder_block_out_channels": (16, 16) for side in ("en", "de")}
        | {f"num_{side}coder_blocks": (1, 1) for side in ("en", "de")},
        lambda: image(3),
    ),
    "AsymmetricAutoencoderKL": (
        {"down_block_out_channels": (16,), "up_block_out_channels": (16,), "norm_num_groups": 4},
        lambda: image(3),
    ),
    "Transformer2DModel": (heads | {"norm_num_groups": 2}, lambda: image(size=8)),
}
