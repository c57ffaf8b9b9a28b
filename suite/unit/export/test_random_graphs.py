"""Seeded random graphs of broadcasts, permutes, slices and reductions agree with eager torch."""

import random
import unittest

import torch
from torch.nn import functional as F

from goldens.export import WebGPU
from suite.unit.export.support import STRICT_C, run

GRAPHS, STEPS = 30, 7


def random_step(rng, values):
    """A description, and a function of all the earlier values. Whole numbers keep every result exact."""
    a = len(values) - 1 if rng.random() < 0.7 else rng.randrange(len(values))
    b = rng.randrange(len(values))
    rank = values[a].dim()
    dim = rng.randrange(-rank, rank) if rank else 0
    size = values[a].shape[dim] if rank else 1
    order = rng.sample(range(rank), rank)
    dims, keep = order[: rng.randint(1, 2)], rng.random() < 0.5
    start, stride = rng.randrange(size), rng.randint(1, 2)
    length = rng.randint(1, size - start)
    padding = [rng.randint(0, 2) for _ in range(2)]
    steps = {
        "add": lambda v: v[a] + v[b],
        "multiply": lambda v: v[a] * v[b],
        "outer difference": lambda v: v[a].unsqueeze(dim) - v[b],
        "where": lambda v: torch.where(v[a] > v[b], v[a], -v[b]),
        "expand": lambda v: v[a].unsqueeze(0).expand(2, *v[a].shape),
        "permute": lambda v: v[a].permute(order),
        "reshape": lambda v: v[a].reshape(v[a].shape[::-1]),
        "slice": lambda v: torch.ops.aten.slice(v[a], dim, start, start + length, stride),
        "select": lambda v: v[a].select(dim, start),
        "sum": lambda v: v[a].sum(dims, keep),
        "amax": lambda v: v[a].amax(dims, keep),
        "argmin": lambda v: v[a].argmin(dim, keep).float(),
        "cat": lambda v: torch.cat([v[a], v[a].flip(dim) + 1], dim),
        "pad": lambda v: F.pad(v[a], padding, value=3),
        "matmul": lambda v: v[a] @ v[a].mT,
    }
    return rng.choice(list(steps.items()))


def random_graph(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 5) for _ in range(rng.randint(2, 3))]
    shapes = [shape, [rng.choice((1, size)) for size in shape[rng.randint(0, 1) :]]]
    values = [torch.tensor([rng.randint(-4, 4) for _ in range(torch.Size(s).numel())]).float().view(s) for s in shapes]
    steps = []
    while len(steps) < STEPS:
        name, step = random_step(rng, values)
        try:
            value = step(values)
        except (RuntimeError, IndexError):  # The shapes do not fit this step.
            continue
        if value.numel() <= 500 and value.dim() <= 5 and value.abs().max() < 1000:
            steps.append((name, step))
            values.append(value)
    return steps, values


class RandomGraphs(unittest.TestCase):
    def check(self, backend):
        graphs = [random_graph(seed) for seed in range(GRAPHS)]
        # Returning only some values leaves the others to share buffers.
        returned = (-1, -2, -5)

        def all_graphs(*inputs):
            outputs = []
            for number, (steps, _) in enumerate(graphs):
                values = list(inputs[2 * number : 2 * number + 2])
                for _, step in steps:
                    values.append(step(values))
                outputs += [values[place] for place in returned]
            return outputs

        results = iter(run(backend, all_graphs, *(each for _, values in graphs for each in values[:2])))
        for seed, (steps, values) in enumerate(graphs):
            actual = [next(results) for _ in returned]
            with self.subTest(seed=seed, steps=[name for name, _ in steps]):
                torch.testing.assert_close(actual, [values[place] for place in returned], rtol=0, atol=0)

    def test_c(self):
        self.check(STRICT_C)

    def test_webgpu(self):
        self.check(WebGPU())
