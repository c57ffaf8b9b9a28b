import collections
import dataclasses
import math

import numpy as np
import torch

from goldens import Case
from goldens.spec.keys import Kind
from suite.unit.support.cases import CoreTest, applied, portable

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    item: object


class Cache:
    def __init__(self, tensor):
        self.layers, self.hits = [Box(tensor)], 3


# Each takes the layer's result and a number, on which its value depends.
EXOTIC = {
    "scalar": lambda x, n: x.sum() * n,
    "bool": lambda x, n: torch.arange(9) > n,
    "uint16": lambda x, n: torch.tensor([65535, n], dtype=torch.uint16),
    "uint64": lambda x, n: torch.tensor([2**63 - n] * 300, dtype=torch.uint64),
    "complex": lambda x, n: torch.complex(x.float(), x.float() * n).conj(),
    "bf16": lambda x, n: (x * n).bfloat16(),
    "float8": lambda x, n: (x.detach() * n).to(torch.float8_e4m3fn),
    "sparse": lambda x, n: (x * n).to_sparse(),
    "int": lambda x, n: n,
    "huge": lambda x, n: 10**30 + n,
    "float": lambda x, n: n / 3,
    "text": lambda x, n: f"größe {n}",
    "numpy": lambda x, n: np.arange(6).reshape(2, 3).T * n,
    "dataclass": lambda x, n: Box(Pair(x * n, None)),
    "cache": lambda x, n: Cache(x * n),
    "mask": lambda x, n: x.masked_fill(torch.arange(8) == n, -math.inf),
    "lowest": lambda x, n: x.masked_fill(torch.arange(8) == n, torch.finfo(x.dtype).min),
}


def exotic(changed=None, **options):
    def function(x):
        values = {name: make(x, 2 if name == changed else 1) for name, make in EXOTIC.items()}
        return values | {"empty": x[:0], "none": None}

    return applied(function, **options)


class OutputsTest(CoreTest):
    def test_each_kind_passes_and_is_really_compared(self):
        self.record(exotic(budget=0), None)
        self.assertNotIn("not checked", str(self.recording))
        self.passes(exotic(), (torch.float64, torch.float32, torch.float16, torch.bfloat16))
        for name in EXOTIC:
            with self.subTest(name):
                failed = [finding.key for finding in self.verdict("math", exotic(name)).findings if not finding.ok]
                self.assertEqual(failed[0].name.partition(".")[0], name)

    def test_names_are_paths_that_cannot_collide(self):
        golden = self.record(applied(lambda x: {"a.b": x, "a": {"b": x}, 0: [x], "0": Pair(x, Cache(x))}))
        names = {"'a.b'", "a.b", "0.0", "'0'.left", "'0'.right.layers.0.item"}
        self.assertEqual({key.name for key in golden.of_kind(Kind.OUTPUT)}, names)

    def test_an_object_that_cannot_be_opened_is_named(self):
        self.record(applied(lambda x: {"y": x, "handle": object()}))
        self.assertIn("output handle (object) cannot be opened", str(self.recording))

    def test_a_container_that_holds_itself(self):
        def function(x):
            result = [x]
            result.append(result)
            return result

        self.assertEqual(list(self.record(applied(function)).of_kind(Kind.OUTPUT)), ["output 0"])

    def test_a_sparse_gradient_equals_a_dense_one(self):
        def case(sparse):
            return Case("Table", lambda: torch.nn.Embedding(9, 4, sparse=sparse), lambda: torch.tensor([1, 1, 5]))

        self.record(case(True))
        self.passes(case(False))

    def test_a_jagged_input(self):
        def case(function):
            def inputs():
                return torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(2, 8)], layout=torch.jagged)

            return Case("Jagged", lambda: function, inputs)

        self.record(case(torch.sin))
        self.passes(case(torch.sin))
        self.verdict("math", case(torch.cos))

    def test_a_quantized_operator_runs_its_own_kernel(self):
        def doubled(x):
            quantized = torch.quantize_per_tensor(x.float(), 0.1, 128, torch.quint8)
            return torch.ops.quantized.add(quantized, quantized, 0.1, 128)

        case = Case("Quantized", lambda: doubled, lambda: torch.randn(99), gradients="none")
        self.assertEqual(self.record(case).tensors["output"].dtype, "quint8")
        with portable():
            self.assertEqual(doubled(torch.ones(1)).int_repr().item(), 148)

    def test_a_missing_gradient_is_not_a_zero_one(self):
        def case(function):
            return Case("Two", lambda: function, lambda: (torch.randn(20), torch.randn(20)))

        self.record(case(lambda x, y: x + 0 * y))
        self.verdict("structure", case(lambda x, y: x + 0))
