"""One-line edits to the source of five transformers architectures, and harmless rewrites to go beside them."""

from typing import NamedTuple

FORWARD, BACKWARD, HALF = "forward", "backward only", "half only"


class Edit(NamedTuple):
    function: str
    """Its qualified name in the architecture's source file."""
    old: str
    new: str
    kind: str = FORWARD


def _skewed(name: str) -> str:
    """An expression with the same value and a gradient that is 10% too large."""
    return f"({name}.detach() + ({name} - {name}.detach()) * 1.1)"


def _in_half(name: str, expression: str) -> str:
    return f"({expression} if {name}.dtype == torch.float16 else {name})"


_H, _ATTENTION = "hidden_states", "eager_attention_forward"
EDITS = {
    "LlamaForCausalLM": [
        Edit("LlamaRMSNorm.forward", "variance + self.variance_epsilon", "variance + 10 * self.variance_epsilon"),
        Edit("LlamaRMSNorm.forward", ".mean(-1, keepdim=True)", ".mean(-2, keepdim=True)"),
        Edit("rotate_half", "(-x2, x1)", "(x2, -x1)"),
        Edit("LlamaRotaryEmbedding.forward", "emb.sin()", "emb.cos()"),
        Edit("repeat_kv", "[:, :, None, :, :]", "[:, None, :, :, :]"),
        Edit(_ATTENTION, "attn_output.transpose(1, 2).contiguous()", "attn_output.contiguous()"),
        Edit("LlamaDecoderLayer.forward", "residual + hidden_states", "residual - hidden_states"),
        Edit("LlamaRMSNorm.forward", "rsqrt(variance +", "rsqrt(variance.detach() +", BACKWARD),
        Edit("apply_rotary_pos_emb", "(k * cos)", "(k.detach() * cos)", BACKWARD),
        Edit("LlamaMLP.forward", "self.gate_proj(x)", f"self.gate_proj({_in_half('x', 'x.bfloat16().half()')})", HALF),
    ],
    "GPT2LMHeadModel": [
        Edit(_ATTENTION, "key.transpose(-1, -2)) * scaling", "key.transpose(-1, -2)) * scaling**2"),
        Edit(_ATTENTION, "softmax(attn_weights, dim=-1)", "softmax(attn_weights, dim=-2)"),
        Edit(_ATTENTION, "attn_weights + attention_mask", "attn_weights + attention_mask.transpose(-1, -2)"),
        Edit("GPT2MLP.forward", "self.act(hidden_states)", "nn.functional.gelu(hidden_states)"),
        Edit("GPT2Block.forward", "attn_output + residual", "attn_output + hidden_states"),
        Edit("GPT2Block.forward", "self.ln_2(hidden_states)", "self.ln_1(hidden_states)"),
        Edit("GPT2Block.forward", "residual + feed_forward", "residual.detach() + feed_forward", BACKWARD),
        Edit(_ATTENTION, "matmul(attn_weights, value)", f"matmul(attn_weights, {_skewed('value')})", BACKWARD),
        Edit("GPT2MLP.forward", f"self.c_proj({_H})", f"self.c_proj({_in_half(_H, _H + ' * 1.01')})", HALF),
        Edit("GPT2MLP.forward", f"self.act({_H})", f"self.act({_H} * 65536 / 65536)", HALF),
    ],
    "BertModel": [
        Edit(
            "BertEmbeddings.forward", "inputs_embeds + token_type_embeddings", "inputs_embeds - token_type_embeddings"
        ),
        Edit(
            "BertEmbeddings.forward",
            "self.position_embeddings(position_ids)",
            "self.position_embeddings(position_ids + 1)",
        ),
        Edit(
            "BertSelfOutput.forward",
            "LayerNorm(hidden_states + input_tensor)",
            "LayerNorm(hidden_states) + input_tensor",
        ),
        Edit("BertIntermediate.forward", "self.intermediate_act_fn(", "torch.relu("),
        Edit("BertPooler.forward", "hidden_states[:, 0]", "hidden_states[:, -1]"),
        Edit(_ATTENTION, "matmul(attn_weights, value)", "matmul(attn_weights, key)"),
        Edit("BertOutput.forward", "hidden_states + input_tensor", "hidden_states + input_tensor.detach()", BACKWARD),
        Edit(_ATTENTION, "matmul(attn_weights, value)", "matmul(attn_weights.detach(), value)", BACKWARD),
        Edit("BertOutput.forward", f"self.dense({_H})", f"self.dense({_H} + 256 - 256)", HALF),
        Edit(
            _ATTENTION, "softmax(attn_weights, dim=-1)", "softmax(attn_weights.bfloat16(), dim=-1).to(key.dtype)", HALF
        ),
    ],
    "T5ForConditionalGeneration": [
        Edit("T5LayerNorm.forward", ".pow(2).mean(-1, keepdim=True)", ".var(-1, keepdim=True)"),
        Edit("T5LayerNorm.forward", "self.weight * hidden_states", "(1 + self.weight) * hidden_states"),
        Edit("T5LayerFF.forward", "self.DenseReluDense(forwarded_states)", "self.DenseReluDense(hidden_states)"),
        Edit(_ATTENTION, "attn_weights + position_bias", "attn_weights + position_bias * 0.99"),
        Edit("T5Attention._relative_position_bucket", "max_exact = num_buckets // 2", "max_exact = num_buckets // 4"),
        Edit("T5LayerCrossAttention.forward", f"= {_H} + self.dropout", f"= normed_{_H} + self.dropout"),
        Edit(_ATTENTION, "attn_weights + position_bias", f"attn_weights + {_skewed('position_bias')}", BACKWARD),
        Edit("T5LayerCrossAttention.forward", "=key_value_states,", "=key_value_states.detach(),", BACKWARD),
        Edit("T5LayerNorm.forward", f"{_H}.to(self.weight.dtype)", f"{_H}.bfloat16().to(self.weight.dtype)", HALF),
        Edit("T5DenseActDense.forward", f"self.wo({_H})", f"self.wo({_in_half(_H, _H + '.clamp(max=1)')})", HALF),
    ],
    "ConvNextModel": [
        Edit("ConvNextLayer.forward", "features.permute(0, 3, 1, 2)", "features.permute(0, 3, 2, 1)"),
        Edit("ConvNextLayer.forward", "self.act(features)", "nn.functional.silu(features)"),
        Edit("ConvNextLayer.forward", "self.layer_scale_parameter * features", "self.layer_scale_parameter + features"),
        Edit("ConvNextLayer.forward", "residual + self.drop_path", "0.5 * residual + self.drop_path"),
        Edit("ConvNextModel.forward", ".mean([-2, -1])", ".amax([-2, -1])"),
        Edit("ConvNextLayer.forward", "self.dwconv(features)", "self.dwconv(features.flip(-1))"),
        Edit("ConvNextLayer.forward", "self.layer_scale_parameter *", "self.layer_scale_parameter.data *", BACKWARD),
        Edit("ConvNextLayer.forward", "self.pwconv2(features)", f"self.pwconv2({_skewed('features')})", BACKWARD),
        Edit("ConvNextLayer.forward", "self.pwconv1(features)", "self.pwconv1(features / 2**20 * 2**20)", HALF),
        Edit(
            "ConvNextLayer.forward", "self.act(features)", f"self.act({_in_half('features', 'features + 0.01')})", HALF
        ),
    ],
}

REWRITES = {
    "LlamaForCausalLM": [
        Edit(
            _ATTENTION, "matmul(query, key_states.transpose(2, 3)) * scaling", "matmul(query * scaling, key_states.mT)"
        ),
        Edit(
            "LlamaRMSNorm.forward",
            "self.weight * hidden_states.to(input_dtype)",
            "2 * self.weight * (hidden_states / 2).to(input_dtype)",
        ),
    ],
    "GPT2LMHeadModel": [
        Edit("GPT2MLP.forward", "self.c_fc(hidden_states)", "hidden_states @ self.c_fc.weight + self.c_fc.bias"),
        Edit(
            "GPT2Attention.forward",
            "self.c_proj(attn_output)",
            "(self.c_proj.weight.T @ attn_output.mT).mT + self.c_proj.bias",
        ),
    ],
    "BertModel": [
        Edit(
            _ATTENTION,
            "matmul(query, key.transpose(2, 3)) * scaling",
            "einsum('bhqd,bhkd->bhqk', query * scaling, key)",
        ),
        Edit(
            "BertIntermediate.forward",
            "self.dense(hidden_states)",
            "hidden_states @ self.dense.weight.T + self.dense.bias",
        ),
    ],
    "T5ForConditionalGeneration": [
        Edit("T5DenseActDense.forward", "self.act(hidden_states)", "(hidden_states + hidden_states.abs()) / 2"),
        Edit(_ATTENTION, "matmul(attn_weights, value)", "matmul(value.mT, attn_weights.mT).mT"),
    ],
    "ConvNextModel": [
        Edit(
            "ConvNextLayer.forward", "self.layernorm(features)", "-self.layernorm(-features) + 2 * self.layernorm.bias"
        ),
        Edit("ConvNextLayerNorm.forward", "features.permute(0, 2, 3, 1)", "features.transpose(1, 2).transpose(2, 3)"),
    ],
}
