"""Faults of a stream's workers that only show when their generators are steered, and streams that look like them."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader

from goldens.pipelines import test_dataset
from suite.unit.pipelines.support import Stream, shard
from suite.unit.pipelines.test_worker_check import MODULE_RNG, WorkerCase, sharded

DATA = torch.randn(1100, 6, generator=torch.Generator().manual_seed(0))


def noisy(indices, noise=100):
    return (DATA[index % len(DATA)] + noise * torch.randn(6) for index in indices)


def buffered(items, rng, size):
    buffer = list(itertools.islice(items := iter(items), size))
    for item in items:
        yield buffer[index := rng.randrange(size)]
        buffer[index] = item
    rng.shuffle(buffer)
    yield from buffer


def with_a_local_generator():
    rng = np.random.default_rng()
    for index in rng.permutation(60):
        yield DATA[index].numpy() * rng.random(6)


def document(index):
    return np.random.default_rng(index).integers(1, 1000, 40 + index % 30)


def packed(indices):
    tokens = itertools.chain.from_iterable(map(document, indices))
    return map(np.array, zip(*[tokens] * 128, strict=False))


def far_apart(length=10**6):
    return range(shard()[0] * length, (shard()[0] + 1) * length)


class SeededCase(WorkerCase):
    seed = 0

    def setUp(self):
        super().setUp()
        torch.manual_seed(self.seed)

    def assert_all_pass(self, streams):
        for name, stream in streams.items():
            with self.subTest(name):
                self.assert_passes(Stream(stream))

    def assert_all_found(self, check, pattern, streams):
        for name, stream in streams.items():
            with self.subTest(name):
                self.assert_found(check, pattern, Stream(stream))


class HiddenRepeats(SeededCase):
    def test_unsharded_streams_are_found_beneath_their_noise(self):
        streams = {
            "heavy noise": lambda: noisy(range(80)),
            "heavy noise for ever": lambda: noisy(itertools.count()),
            "shuffled": lambda: noisy(torch.randperm(300)),
            "shuffled and numbered": lambda: enumerate(noisy(torch.randperm(30), 0.1)),
            "noise after a buffer": lambda: noisy(buffered(range(80), random, 16)),
            "noise before a buffer": lambda: buffered(noisy(range(80)), random, 16),
            "a local generator": with_a_local_generator,
            "text": lambda: (f"line {index} {random.random()}" for index in range(40)),
        }
        self.assert_all_found("repeated_stream", "apart from noise", streams)

    def test_a_long_shuffled_stream_is_found_when_it_is_read_whole(self):
        loader = DataLoader(Stream(lambda: noisy(torch.randperm(1100))), 100, num_workers=2)
        self.assert_fault("repeated_stream", "apart from noise", test_dataset, loader, None)

    def test_random_and_sharded_streams_pass(self):
        count = itertools.count
        self.assert_all_pass(
            {
                "synthetic": lambda: (torch.randn(6) for _ in count()),
                "numbered": lambda: enumerate(torch.randn(6) for _ in range(80)),
                "in chunks": lambda: (row for _ in range(2) for row in torch.randn(40, 6)),
                "a curriculum": lambda: (torch.randn(6) * (1 + step / 100) for step in count()),
                "a walk": lambda: itertools.accumulate(random.choice((-1, 1)) for _ in range(80)),
                "drawn with replacement": lambda: noisy(random.randrange(80) for _ in range(80)),
                "shuffled shards": lambda: noisy(random.sample(list(sharded(range(80))), 80 // shard()[1])),
                "equal shards": lambda: noisy(index // 2 for index in sharded(range(160))),
            }
        )


class SharedDraws(SeededCase):
    def test_a_generator_that_seldom_draws_is_found(self):
        rng = random.Random(self.seed)

        def seldom(indices, period):
            return (
                index + (rng.random() if place % period == period - 1 else 0.0) for place, index in enumerate(indices)
            )

        streams = {
            "every fifth": lambda: seldom(sharded(range(80)), 5),
            "every hundredth": lambda: seldom(sharded(itertools.count()), 100),
            "far apart": lambda: seldom(far_apart(), 20),
            "with other noise": lambda: (value + torch.rand(2) for value in seldom(sharded(range(200)), 9)),
            "a global in an expression": lambda: (
                DATA[i].flip(0) if MODULE_RNG.random() < 0.5 else DATA[i] for i in sharded(range(200))
            ),
            "masked tokens": lambda: (row * [rng.random() > 0.1 for _ in row] for row in packed(sharded(range(200)))),
            "cropped tokens": lambda: (row[(at := rng.randrange(64)) : at + 64] for row in packed(sharded(range(200)))),
            "beside its buffer": lambda: (i + rng.random() for i in buffered(sharded(range(200)), rng, 16)),
        }
        self.assert_all_found("shared_generator", "same random numbers", streams)

    def test_a_generator_that_only_orders_or_draws_before_sharding_passes(self):
        rng, count = random.Random(self.seed), itertools.count
        self.assert_all_pass(
            {
                "a large buffer": lambda: buffered(far_apart(), rng, 10_000),
                "a buffer of documents": lambda: packed(buffered(sharded(range(400)), rng, 50)),
                "a buffer and noise": lambda: noisy(buffered(sharded(range(200)), rng, 16)),
                "a buffer before sharding": lambda: noisy(sharded(buffered(range(200), rng, 16))),
                "a shuffle in each pass": lambda: noisy(i for _ in count() for i in sharded(rng.sample(range(50), 50))),
                "new data in each pass": lambda: (
                    x + random.random() for _ in count() for x in sharded([rng.random() for _ in range(50)])
                ),
                "rare noise before sharding": lambda: sharded(
                    i + random.random() + (rng.random() if i % 9 == 0 else 0) for i in range(200)
                ),
            }
        )
