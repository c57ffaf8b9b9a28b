"""Public architectures, built small from their configs. Each is a plain case: a model and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

VOCABULARY = 128
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = LAYERS | SPECIAL | {"vocab_size": VOCABULARY}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = GROUPED | {"num_experts_per_tok": 2}
PAIRED = SPECIAL | {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 1}
PAIRED |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = SPECIAL | {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
WAVES = LAYERS | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
STATES = SPECIAL | {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}


def text() -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 16))}


def text_pair() -> dict[str, torch.Tensor]:
    return text() | {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 10))}


def images() -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def sound() -> dict[str, torch.Tensor]:
    return {"input_values": torch.randn(2, 240)}


def spectrum() -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(2, 16, 40), "decoder_input_ids": torch.randint(3, VOCABULARY, (2, 10))}


@dataclass(frozen=True)
class Architecture:
    family: str
    class_name: str
    config: dict[str, Any]
    inputs: Callable[[], dict[str, torch.Tensor]]

    def builder(self, attention: str | None = None) -> Callable[[], torch.nn.Module]:
        model_class = getattr(transformers, self.class_name)
        kernel = {"attn_implementation": attention} if attention else {}
        return lambda: model_class(model_class.config_class(**self.config, **kernel))


_TABLE: dict[str, list[tuple[str, dict[str, Any], Callable[[], dict[str, torch.Tensor]]]]] = {
    "decoder": [
        ("LlamaForCausalLM", GROUPED, text),
        ("MistralForCausalLM", GROUPED | {"sliding_window": 8}, text),
        ("Qwen3ForCausalLM", GROUPED, text),
        ("Gemma3ForCausalLM", GROUPED | {"sliding_window": 8}, text),
        ("Phi3ForCausalLM", TEXT, text),
        ("GPT2LMHeadModel", SPECIAL | {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4}, text),
        ("GPTNeoXForCausalLM", TEXT, text),
        ("BloomForCausalLM", SPECIAL | {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 2, "n_head": 4}, text),
        ("OPTForCausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, text),
    ],
    "encoder": [
        ("BertModel", TEXT, text),
        ("RobertaModel", TEXT, text),
        ("AlbertModel", TEXT | {"embedding_size": 16}, text),
        ("DebertaV2Model", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, text),
        ("ModernBertModel", TEXT | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}, text),
    ],
    "encoder-decoder": [
        ("T5ForConditionalGeneration", T5, text_pair),
        ("BartForConditionalGeneration", PAIRED, text_pair),
        ("M2M100ForConditionalGeneration", PAIRED, text_pair),
    ],
    "experts": [
        ("MixtralForCausalLM", ROUTED | {"num_local_experts": 4}, text),
        ("Qwen3MoeForCausalLM", ROUTED | {"num_experts": 4, "moe_intermediate_size": 16}, text),
        ("GptOssForCausalLM", ROUTED | {"num_local_experts": 4, "sliding_window": 8}, text),
        (
            "SwitchTransformersModel",
            T5
            | {
                "num_decoder_layers": 2,
                "num_experts": 4,
                "num_sparse_encoder_layers": 1,
                "num_sparse_decoder_layers": 1,
            },
            text_pair,
        ),
    ],
    "state-space": [
        ("MambaForCausalLM", STATES, text),
        ("Mamba2ForCausalLM", STATES | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}, text),
        ("FalconMambaForCausalLM", STATES, text),
    ],
    "convolutional": [
        ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, images),
        ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}, images),
        ("RegNetModel", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "groups_width": 8}, images),
        ("MobileNetV1Model", {"depth_multiplier": 0.03, "image_size": 32}, images),
    ],
    "vision transformer": [
        ("ViTModel", PATCHES, images),
        ("Dinov2Model", PATCHES, images),
        (
            "SwinModel",
            {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
            images,
        ),
        ("CLIPVisionModel", PATCHES, images),
    ],
    "speech": [
        ("WhisperModel", PAIRED | {"num_mel_bins": 16, "max_source_positions": 20}, spectrum),
        ("Wav2Vec2Model", WAVES, sound),
        ("WavLMModel", WAVES, sound),
    ],
}
ARCHITECTURES = {row[0]: Architecture(family, *row) for family, rows in _TABLE.items() for row in rows}
