"""Ports of the benchmark's models to JAX, with names and layouts of their own, and the bugs that can be planted."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.accuracy.ports_models import HEADS, LAYERS, WIDTH

Array = Any
HEAD = WIDTH // HEADS

BUGS = {
    "decoder": {
        "embedding scaled by the root of the width": "tok",
        "norm with 1 + weight": "b0/n1",
        "norm that subtracts the mean": "b1/n1",
        "norm with an epsilon of 1e-3": "b0/n1",
        "query weight transposed": "b1/q",
        "interleaved rotary pairs": "b0/q_rot",
        "rotary base of 500,000": "b0/q_rot",
        "key heads tiled and not repeated": "b0/p",
        "scores scaled by the width": "b0/p",
        "causal mask off by one": "b2/p",
        "gelu for silu": "b1/hid",
        "gate and up swapped": "b2/hid",
        "residual from the normed value": "b1/res",
        "head tied to the embedding": "scores",
    },
    "encoder": {
        "positions start at 1": "sum",
        "no token type": "sum",
        "padding not masked": "0.ctx",
        "softmax over the queries": "1.ctx",
        "heads joined without a transpose": "1.ctx",
        "output weight transposed": "0.proj",
        "unbiased variance": "emb",
        "relu for gelu": "2.ff",
        "another layer's weight": "1.ff",
    },
    "convnet": {
        "SAME padding with a stride": "c0",
        "channels in BGR": "c0",
        "kernel flipped": "r1.a",
        "average for max pooling": "pooled",
        "variance without its root": "r0.an",
        "relu before the residual": "r1.y",
        "flattened in NHWC": "classes",
    },
}
"""Each model's bugs, with the first tensor that each makes wrong."""


class Port:
    """One run of a port. `saved` holds what it would write to a file."""

    def __init__(self, given: Mapping[str, Array], dtype: str, bug: str | None) -> None:
        self.given = {name: jnp.asarray(a, dtype if a.dtype.kind == "f" else None) for name, a in given.items()}
        self.dtype, self.bug = dtype, bug
        self.saved: dict[str, Array] = {}

    def save(self, name: str, value: Array) -> Array:
        self.saved[name] = value
        return value

    def has(self, bug: str, here: bool = True) -> bool:
        return here and self.bug == bug

    def weight(self, name: str) -> Array:
        return self.given[f"weight {name}"]


def decoder(port: Port) -> None:
    """Time comes first, and heads are split."""

    def norm(x: Array, name: str, centred: bool = False) -> Array:
        wide, gain = x.astype("float32"), port.weight(f"lm.model.{name}.weight")
        wide = wide - wide.mean(-1, keepdims=True) if centred else wide
        epsilon = 1e-3 if port.has("norm with an epsilon of 1e-3") else 1e-5
        normed = (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)
        return normed * (1 + gain if port.has("norm with 1 + weight") else gain)

    def rotated(x: Array) -> Array:
        base = 5e5 if port.has("rotary base of 500,000") else 1e4
        angles = (jnp.arange(len(x))[:, None] * base ** (-jnp.arange(0, HEAD, 2) / HEAD))[:, None, None]
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        if port.has("interleaved rotary pairs"):
            a, b = x[..., ::2], x[..., 1::2]
            return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def linear(x: Array, layer: int, name: str, transposed: bool = False) -> Array:
        weight = port.weight(f"lm.model.layers.{layer}.{name}_proj.weight")
        return x @ (weight if transposed else weight.T)

    table = port.weight("lm.model.embed_tokens.weight")
    x = table[port.given["input 0"].T]
    x = port.save("tok", x * WIDTH**0.5 if port.has("embedding scaled by the root of the width") else x)
    time, batch, _ = x.shape
    for i in range(LAYERS):
        h = norm(x, f"layers.{i}.input_layernorm", port.has("norm that subtracts the mean", i == 1))
        port.save(f"b{i}/n1", h)
        q = port.save(f"b{i}/q", linear(h, i, "self_attn.q", port.has("query weight transposed", i == 1)))
        q, k, v = (
            t.reshape(time, batch, -1, HEAD) for t in (q, linear(h, i, "self_attn.k"), linear(h, i, "self_attn.v"))
        )
        q, k = port.save(f"b{i}/q_rot", rotated(q)), port.save(f"b{i}/k_rot", rotated(k))
        tiles = port.has("key heads tiled and not repeated")
        k, v = (jnp.tile(t, (1, 1, 2, 1)) if tiles else jnp.repeat(t, 2, 2) for t in (k, v))
        scores = (
            jnp.einsum("tbhd,sbhd->bhts", q, k) * (WIDTH if port.has("scores scaled by the width") else HEAD) ** -0.5
        )
        seen = jnp.tril(jnp.ones((time, time), bool), int(port.has("causal mask off by one", i == 2)))
        p = port.save(f"b{i}/p", jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)))
        attended = linear(jnp.einsum("bhts,sbhd->tbhd", p, v).reshape(x.shape), i, "self_attn.o")
        x = port.save(f"b{i}/mid", x + port.save(f"b{i}/att", attended))
        h = norm(x, f"layers.{i}.post_attention_layernorm")
        gate, up = linear(h, i, "mlp.gate"), linear(h, i, "mlp.up")
        gate, up = (up, gate) if port.has("gate and up swapped", i == 2) else (gate, up)
        hidden = port.save(f"b{i}/hid", (jax.nn.gelu if port.has("gelu for silu", i == 1) else jax.nn.silu)(gate) * up)
        x = h if port.has("residual from the normed value", i == 1) else x
        x = port.save(f"b{i}/res", x + linear(hidden, i, "mlp.down"))
    head = table if port.has("head tied to the embedding") else port.weight("lm.lm_head.weight")
    port.save("scores", norm(x, "norm") @ head.T)


def encoder(port: Port) -> None:
    """Everything is computed in the port's dtype, and padded positions are zeroed."""

    def dense(x: Array, name: str, transposed: bool = False) -> Array:
        weight = port.weight(f"bert.{name}.weight")
        return x @ (weight if transposed else weight.T) + port.weight(f"bert.{name}.bias")

    def norm(x: Array, name: str) -> Array:
        variance = x.var(-1, keepdims=True, ddof=int(port.has("unbiased variance")))
        normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(variance + 1e-12)
        normed = normed * port.weight(f"bert.{name}.LayerNorm.weight") + port.weight(f"bert.{name}.LayerNorm.bias")
        return jnp.where(mask[..., None], normed, 0)

    ids, mask = port.given["input 0"], port.given["input 1"]
    words, places, types = (
        port.weight(f"bert.embeddings.{t}_embeddings.weight") for t in ("word", "position", "token_type")
    )
    x = words[ids] + places[jnp.arange(ids.shape[1]) + port.has("positions start at 1")]
    x = port.save("sum", x if port.has("no token type") else x + types[0])
    x = port.save("emb", norm(x, "embeddings"))
    for i in range(LAYERS):
        layer = f"encoder.layer.{i}"
        q, k, v = (
            dense(x, f"{layer}.attention.self.{name}").reshape(*ids.shape, HEADS, HEAD).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = port.save(f"{i}.qk", port.save(f"{i}.q", q) @ k.mT) * HEAD**-0.5
        scores = scores if port.has("padding not masked") else jnp.where(mask[:, None, None], scores, -1e4)
        context = jax.nn.softmax(scores, -2 if port.has("softmax over the queries", i == 1) else -1) @ v
        context = context if port.has("heads joined without a transpose", i == 1) else context.swapaxes(1, 2)
        context = port.save(f"{i}.ctx", context.reshape(x.shape))
        projected = dense(context, f"{layer}.attention.output.dense", port.has("output weight transposed", i == 0))
        x = port.save(f"{i}.att", norm(x + port.save(f"{i}.proj", projected), f"{layer}.attention.output"))
        hidden = dense(x, f"encoder.layer.{0 if port.has(_OTHER_LAYER, i == 1) else i}.intermediate.dense")
        hidden = jax.nn.relu(hidden) if port.has("relu for gelu", i == 2) else jax.nn.gelu(hidden, approximate=False)
        x = norm(x + dense(port.save(f"{i}.ff", hidden), f"{layer}.output.dense"), f"{layer}.output")
        port.save(f"{i}.y", x)


_OTHER_LAYER = "another layer's weight"


def convnet(port: Port) -> None:
    """Channels come last."""

    def conv(x: Array, name: str, stride: int = 1, flipped: bool = False) -> Array:
        kernel = port.weight(f"{name}.weight").transpose(2, 3, 1, 0)
        padding = "SAME" if port.has("SAME padding with a stride") else [(1, 1), (1, 1)]
        kernel = kernel[::-1, ::-1] if flipped else kernel
        y = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return y + port.given.get(f"weight {name}.bias", 0)

    def norm(x: Array, name: str, rooted: bool = True) -> Array:
        mean, variance, gain, bias = (
            port.weight(f"{name}.{n}") for n in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / (jnp.sqrt(variance + 1e-5) if rooted else variance + 1e-5) * gain + bias

    x = port.given["input 0"].transpose(0, 2, 3, 1)
    x = jax.nn.relu(port.save("c0", conv(x[..., ::-1] if port.has("channels in BGR") else x, "stem", 2)))
    windows = x.reshape(len(x), 8, 2, 8, 2, -1)
    x = port.save("pooled", windows.mean((2, 4)) if port.has("average for max pooling") else windows.max((2, 4)))
    for i in range(2):
        y = port.save(f"r{i}.a", conv(x, f"blocks.{i}.conv1", flipped=port.has("kernel flipped", i == 1)))
        y = port.save(f"r{i}.an", norm(y, f"blocks.{i}.bn1", not port.has("variance without its root", i == 0)))
        y = norm(conv(jax.nn.relu(y), f"blocks.{i}.conv2"), f"blocks.{i}.bn2")
        x = port.save(
            f"r{i}.y", jax.nn.relu(y) + x if port.has("relu before the residual", i == 1) else jax.nn.relu(y + x)
        )
    x = port.save("features", jax.nn.relu(conv(x, "down", 2)))
    x = x if port.has("flattened in NHWC") else x.transpose(0, 3, 1, 2)
    port.save("classes", x.reshape(len(x), -1) @ port.weight("head.weight").T + port.weight("head.bias"))


_PORTS: dict[str, Callable[[Port], None]] = {"decoder": decoder, "encoder": encoder, "convnet": convnet}


def run(
    model: str, given: Mapping[str, Array], dtype: str, bug: str | None = None, jit: bool = False
) -> dict[str, Array]:
    """What a port saves. With `jit`, XLA fuses it, and the tensors come in the order of their names."""

    def saved() -> dict[str, Array]:
        port = Port(given, dtype, bug)
        _PORTS[model](port)
        return port.saved

    return jax.jit(saved)() if jit else saved()
