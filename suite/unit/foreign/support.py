"""A small attention model, and a port of it to plain tensor code with time first."""

import torch
from torch import nn
from torch.nn import functional

import goldens

BATCH, TIME, WIDTH, HEADS, VOCABULARY = 2, 6, 32, 4, 23


def rotated(x, interleaved=False):
    """`x` is [batch, heads, time, width]."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 100.0 ** (-torch.arange(half) / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    parts = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, mask):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        seen = None if mask is None else mask[:, None, None].bool()
        x = x + self.out(
            functional.scaled_dot_product_attention(rotated(q), rotated(k), v, seen).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def net_case(inputs=lambda: torch.randint(VOCABULARY, (BATCH, TIME)), **options):
    return goldens.Case("Net", Net, inputs, **options)


def port(given, dtype=torch.float32, interleaved=False, **faults):
    """What the port saves. A fault is a function of the tensor of its name, and the port goes on with its result."""
    given = {name: torch.as_tensor(array) for name, array in given.items()}
    saved = {}

    def save(name, value):
        saved[name] = faults.get(name, lambda value: value)(value)
        return saved[name]

    def weight(name):
        return given[f"weight {name}"].to(dtype)

    def linear(x, name):
        return x @ weight(f"{name}.weight").T + weight(f"{name}.bias")

    x = save("tokens", weight("embed.weight")[given["input 0"].T])
    for i in range(2):
        block = f"blocks.{i}"
        h = save(
            f"n{i}", functional.layer_norm(x, [WIDTH], weight(f"{block}.norm.weight"), weight(f"{block}.norm.bias"))
        )
        q, k, v = linear(h, f"{block}.qkv").unflatten(-1, (3, HEADS, -1)).permute(2, 1, 3, 0, 4)
        q, k = save(f"q{i}", rotated(q, interleaved)), save(f"k{i}", rotated(k, interleaved))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if "input 1" in given:
            scores = scores.masked_fill(given["input 1"][:, None, None] == 0, -1e4)
        context = save(f"c{i}", (save(f"p{i}", scores.softmax(-1)) @ v).permute(2, 0, 1, 3))
        x = save(f"mid{i}", x + save(f"a{i}", linear(context.flatten(2), f"{block}.out")))
        hidden = save(f"h{i}", functional.gelu(linear(x, f"{block}.mlp.0")))
        x = save(f"x{i}", x + save(f"m{i}", linear(hidden, f"{block}.mlp.2")))
    save("z", linear(x, "head"))
    return saved


def noise_like(tensor):
    """Values of the same size that have nothing to do with the tensor's."""
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1)).to(tensor.dtype) * tensor.std()


def only(saved, *names):
    return {name: saved[name] for name in names}


def wrong_names(result):
    return [row.name for row in result.wrong]
