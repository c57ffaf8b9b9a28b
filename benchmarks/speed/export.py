"""Time the exported C of the standard MLP against eager torch on one thread, and measure each back end's error.

Exits 1 if the C compiles with a warning, is wrong, or takes more than 3 times as long as eager torch.
"""

import argparse
import copy
import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from goldens.base.errors import Unavailable
from goldens.export import C, OnnxRuntime, TorchExport, WebGPU, export_model
from goldens.export.backends import find_compiler
from goldens.models import GPT, MLP, GPTConfig, GPTEmbedding, TransformerConfig
from goldens.timing.ratio import time_ratio

SIZES, BATCH = [480, 1024, 1024, 512, 256, 1], 1024
FLAGS = ["-std=c99", "-O3", "-march=native", "-Wall", "-Wextra", "-Werror"]
LIMIT = 3.0


def standard_mlp() -> MLP:
    model = MLP(SIZES).eval()
    # Otherwise the last ReLU may zero every output, and any program would look right.
    model.biases[-1].data.fill_(1)
    return model


def relative_error(actual: Tensor, truth: Tensor) -> float:
    return float((actual.double() - truth).norm() / truth.norm())


def speed() -> bool:
    model, x = standard_mlp(), torch.randn(BATCH, SIZES[0])
    output = torch.empty(BATCH, SIZES[-1])
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "net.c"), Path(folder, "net.so")
        source.write_text(export_model(model, "clang", x)[0], encoding="ascii")
        if subprocess.run([*find_compiler(), *FLAGS, "-shared", "-fPIC", source, "-o", library, "-lm"]).returncode:
            return False
        net = ctypes.CDLL(str(library)).net
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (x, output)]
    timing = time_ratio(lambda: net(*pointers), lambda: model(x))
    truth = copy.deepcopy(model).double()(x.double())
    error, eager_error = relative_error(output, truth), relative_error(model(x), truth)
    print(f"MLP {SIZES} at batch {BATCH}, no warnings under {' '.join(FLAGS)}")
    print(f"C against eager torch {torch.__version__}: {timing}, limit {LIMIT:g}x")
    print(f"error against fp64: C {error:.2e}, eager {eager_error:.2e}")
    return timing.ratio <= LIMIT and error <= 4 * eager_error


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        output = self.model(*inputs)
        return (output if isinstance(output, Tensor) else output[0],)


def subjects() -> Iterator[tuple[str, nn.Module, list[Tensor]]]:
    import transformers

    tokens = torch.randint(100, (4, 16))
    yield "GPT", GPT(GPTConfig.from_yaml(Path(__file__).parents[2] / "data/configs/tiny.yaml")), [tokens]
    yield "embedding", GPTEmbedding(TransformerConfig(hidden_size=12), 100, 16), [tokens, tokens.argsort()]
    yield "MLP", standard_mlp(), [torch.randn(64, SIZES[0])]
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    yield "ResNet", transformers.ResNetModel(resnet), [torch.randn(2, 3, 32, 32)]
    bert = transformers.BertConfig(
        vocab_size=100, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128
    )
    yield "BERT", transformers.BertModel(bert), [tokens, (tokens > 10).long()]


def accuracy() -> None:
    backends: list[TorchExport | OnnxRuntime | C | WebGPU] = [TorchExport(), OnnxRuntime(), C(), WebGPU()]
    print(f"{'relative L2 error':<18}{'eager':>14}" + "".join(f"{backend.name:>14}" for backend in backends))
    for name, subject, inputs in subjects():
        model = FirstOutput(subject).eval()
        (truth,) = copy.deepcopy(model).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
        cells = [f"{relative_error(model(*inputs)[0], truth):.2e}"]
        for backend in backends:
            try:
                cells.append(f"{relative_error(backend.run(model, inputs)[0], truth):.2e}")
            except Unavailable:
                cells.append("absent")
        print(f"{name:<18}" + "".join(f"{cell:>14}" for cell in cells))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", action="store_true", help="print the errors instead (needs transformers)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        if options.accuracy:
            accuracy()
            return 0
        return 0 if speed() else 1


if __name__ == "__main__":
    sys.exit(main())
