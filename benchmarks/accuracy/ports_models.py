"""The torch originals of the ports' benchmark: a decoder, an encoder with padding and a convolutional net."""

import torch
import transformers
from torch import Tensor, nn

import goldens

WIDTH, HEADS, LAYERS, TOKENS = 64, 4, 3, 12
_SIZES = {
    "vocab_size": 101,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.LlamaConfig(**_SIZES, num_key_value_heads=2, rms_norm_eps=1e-5, use_cache=False)
        self.lm = transformers.LlamaForCausalLM(config)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm(ids).logits


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.BertConfig(**_SIZES, max_position_embeddings=32)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.bert(ids, attention_mask=mask).last_hidden_state


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool = nn.Conv2d(3, 12, 3, stride=2, padding=1), nn.MaxPool2d(2)
        self.blocks = nn.Sequential(Block(12), Block(12))
        self.down, self.head = nn.Conv2d(12, 20, 3, stride=2, padding=1), nn.Linear(20 * 4 * 4, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.down(self.blocks(self.pool(self.stem(x).relu()))).relu().flatten(1))


def _ids() -> Tensor:
    return torch.randint(1, 101, (2, TOKENS))


def cases(seed: int) -> dict[str, goldens.Case]:
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 4]])).long()
    return {
        "decoder": goldens.Case("decoder", Decoder, _ids, seed=seed),
        "encoder": goldens.Case("encoder", Encoder, lambda: (_ids(), mask), seed=seed),
        "convnet": goldens.Case("convnet", ConvNet, lambda: torch.randn(2, 3, 32, 32), seed=seed),
    }
