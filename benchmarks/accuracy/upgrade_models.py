"""The architectures of the upgrade benchmark: the survey's, and more that both releases of transformers have."""

from collections.abc import Callable
from typing import Any

from benchmarks.accuracy.survey_models import (
    ARCHITECTURES,
    GROUPED,
    PAIRED,
    PATCHES,
    ROUTED,
    T5,
    TEXT,
    WAVES,
    Architecture,
    images,
    sound,
    text,
    text_pair,
)

_EXPERTS = ROUTED | {"num_local_experts": 4, "num_experts": 4, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = _SHARED | {
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_MORE: list[tuple[str, str, dict[str, Any], Callable[[], Any]]] = [
    (
        "ForCausalLM",
        "Qwen2 Gemma Gemma2 Granite Olmo Olmo2 Cohere Starcoder2 SmolLM3 Glm Glm4 Helium Nemotron StableLm",
        GROUPED,
        text,
    ),
    ("ForCausalLM", "Phi Persimmon BioGpt Falcon", TEXT, text),
    ("ForCausalLM", "Olmoe Phimoe GraniteMoe", _EXPERTS, text),
    ("ForCausalLM", "Qwen2Moe", _EXPERTS | {"shared_expert_intermediate_size": 24}, text),
    ("ForCausalLM", "Glm4Moe Dots1", _SHARED, text),
    ("ForCausalLM", "DeepseekV2 DeepseekV3", _LATENT | {"num_key_value_heads": 4}, text),
    ("Model", "Electra XLMRoberta MPNet Ernie Deberta RoFormer Data2VecText", TEXT, text),
    ("ForMaskedLM", "Bert", TEXT, text),
    ("ForConditionalGeneration", "MBart Pegasus", PAIRED, text_pair),
    ("ForConditionalGeneration", "MT5", T5, text_pair),
    ("Model", "DeiT Beit IJepa SiglipVision", PATCHES, images),
    ("Model", "Hubert", WAVES, sound),
]
UPGRADED = ARCHITECTURES | {
    name + ending: Architecture("", name + ending, config, inputs)
    for ending, names, config, inputs in _MORE
    for name in names.split()
}
