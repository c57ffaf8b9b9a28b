# The suite's GPT. Its vocabulary holds every byte.
vocab_size: 256
seq_len: 16
d_model: 32
d_ffn: 48
d_qkv: 8
n_heads: 4
n_layers: 2
attn_dropout: 0.2
dropout: 0.1
tie_weights: false
