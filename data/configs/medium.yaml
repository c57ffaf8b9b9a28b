# 504,080,384 parameters.
vocab_size: 32768
seq_len: 512
d_model: 1024
d_ffn: 4096
d_qkv: 64
n_heads: 16
n_layers: 26
attn_dropout: 0
dropout: 0
tie_weights: false
