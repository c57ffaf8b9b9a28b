import itertools
import random

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from goldens.pipelines import test_dataset
from suite.unit.pipelines.support import Indexed, PipelineCase, Stream, shard

# How to make each kind of generator from a seed, and how to draw from it.
GENERATORS = {
    "random.Random": (random.Random, lambda rng: rng.random()),
    "numpy.Generator": (np.random.default_rng, lambda rng: rng.random()),
    "numpy.RandomState": (np.random.RandomState, lambda rng: rng.rand()),
    "torch.Generator": (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.rand((), generator=rng)),
}
MODULE_RNG = np.random.default_rng(0)


class Noisy:
    def __init__(self, kind="random.Random", draws=lambda index: 1, seed_for=None):
        self.make, self.draw = GENERATORS[kind]
        self.rng, self.draws, self.seed_for = self.make(0), draws, seed_for

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if self.seed_for is not None:
            self.rng = self.make(self.seed_for(index))
        return index + sum(self.draw(self.rng) for _ in range(self.draws(index)))


class Jitter:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.rng.random()


def reseed(worker_id):
    info = get_worker_info()
    info.dataset.rng = info.dataset.make(info.seed % 2**32)


def sharded(items):
    worker, workers = shard()
    return itertools.islice(items, worker, None, workers)


def rows(indices):
    return (torch.arange(3) + index for index in indices)


def augmented(indices, noise):
    images = torch.randn(80, 12, generator=torch.Generator().manual_seed(0))
    return ((images[index] + noise * torch.randn(12), int(images[index].argmax())) for index in indices)


class WorkerCase(PipelineCase):
    def assert_found(self, check, pattern, dataset, batch_size=2, **options):
        self.assert_fault(check, pattern, test_dataset, DataLoader(dataset, batch_size, num_workers=2, **options))

    def assert_passes(self, dataset, allow=(), **options):
        self.assertEqual(test_dataset(DataLoader(dataset, 2, num_workers=2, **options), allow=allow).samples, 3)


class RepeatedStream(WorkerCase):
    def test_unsharded_streams(self):
        streams = {
            "endless": lambda: rows(itertools.count()),
            "numbers": lambda: range(9),
            "shorter than a batch": lambda: rows(range(1)),
            "shuffled anew in each worker": lambda: rows(torch.randperm(100)),
            "seeded in __iter__": lambda: iter(random.Random(0).random, None),
        }
        for name, stream in streams.items():
            with self.subTest(name):
                self.assert_found("repeated_stream", "Workers 0 and 1.*repeats the stream", Stream(stream), 4)
        self.assert_passes(Stream(streams["endless"]), allow="repeated_stream")

    def test_unsharded_streams_whose_workers_add_noise_of_their_own(self):
        for stream in (lambda: augmented(range(80), 0.1), lambda: (x for x, _ in augmented(range(80), 0.1))):
            self.assert_found("repeated_stream", "apart from noise", Stream(stream))
        self.assert_found("repeated_stream", "apart from noise", Stream(lambda: augmented(range(80), 100)))

    def test_sharded_and_random_streams_pass(self):
        streams = {
            "noisy": lambda: augmented(sharded(range(80)), 0.1),
            "noisy halves": lambda: enumerate(augmented(range(40 * shard()[0], 80), 100)),
            "smooth": lambda: sharded(index**0.5 + torch.rand(3) / 1000 for index in range(80)),
            "classes in turn": lambda: ((torch.randn(4) + 9 * (i % 3), i % 3) for i in range(80)),
            "endless": lambda: sharded(rows(itertools.count())),
            "uneven": lambda: sharded(range(9)),
            "equal shards of labels": lambda: sharded(index // 4 for index in range(40)),
            "random labels": lambda: iter(lambda: random.randrange(2), None),
            "one busy worker": lambda: itertools.count() if shard()[0] else [],
        }
        for name, stream in streams.items():
            with self.subTest(name):
                self.assert_passes(Stream(stream))

    def test_a_loader_subclass_is_read_as_it_is_and_its_workers_are_checked(self):
        class Doubling(DataLoader):
            def __iter__(self):
                for batch in super().__iter__():
                    yield batch * 2

        seen = []
        test_dataset(Doubling(Stream(lambda: sharded(range(9))), num_workers=2), callback=seen.append)
        self.assertEqual(torch.cat(seen).tolist(), [0, 2, 4])
        self.assert_fault("repeated_stream", "repeats", test_dataset, Doubling(Stream(lambda: range(9)), num_workers=2))
        self.assert_fault("error", "ZeroDivision", test_dataset, Doubling(Indexed(lambda i: 1 / i), num_workers=2))


class SharedGenerator(WorkerCase):
    def test_each_kind_of_generator_copied_and_reseeded(self):
        for kind in GENERATORS:
            with self.subTest(kind):
                self.assert_found("shared_generator", r"dataset\.rng", Noisy(kind), shuffle=True)
                self.assert_found("shared_generator", r"dataset\.rng", Noisy(kind, draws=lambda index: 1 + index * 99))
                self.assert_passes(Noisy(kind), shuffle=True, worker_init_fn=reseed)
        self.assert_passes(Noisy(), allow="shared_generator")

    def test_spawned_workers(self):
        self.assert_found("shared_generator", r"dataset\.rng", Jitter(), multiprocessing_context="spawn")

    def test_wherever_the_generator_is_kept(self):
        rng = random.Random(0)
        self.assert_found("shared_generator", r"datasets\[0\]\.rng", ConcatDataset([Noisy()]))
        self.assert_found("shared_generator", "rng .used by", Indexed(lambda index: index + rng.random()))
        self.assert_found("shared_generator", "MODULE_RNG", Indexed(lambda index: index + MODULE_RNG.normal()))
        self.assert_found("shared_generator", "rng", Indexed(int), collate_fn=lambda batch: batch[0] + rng.random())

    def test_a_global_generator_given_one_seed(self):
        dataset = Indexed(lambda index: index + np.random.rand())
        self.assert_found("shared_generator", "NumPy's global", dataset, worker_init_fn=lambda _: np.random.seed(0))
        self.assert_passes(dataset)

    def test_harmless_generators_pass(self):
        self.assert_passes(Indexed(int), persistent_workers=True, shuffle=True)
        self.assert_passes(Noisy(draws=lambda index: 0))
        self.assert_passes(Noisy(seed_for=lambda index: index))
        self.assert_passes(Noisy(seed_for=lambda index: 7))
        own = [random.Random(0), random.Random(1)]
        self.assert_passes(Indexed(lambda index: own[shard()[0]].random()))

    def test_streams_that_draw_the_same_numbers(self):
        rng = np.random.default_rng(0)
        endless = Stream(lambda: iter(rng.random, None))
        self.assert_found("shared_generator", "repeat the same stream", endless)
        self.assert_passes(endless, allow="shared_generator")
        noisy_shards = Stream(lambda: (index + rng.normal() for index in sharded(range(11))))
        self.assert_found("shared_generator", "same random numbers", noisy_shards)
        uneven_draws = Stream(lambda: (rng.normal(size=1 + index).sum() for index in sharded(range(40))))
        self.assert_found("shared_generator", "same random numbers", uneven_draws)

    def test_streams_that_need_one_seed_or_reseed_themselves_pass(self):
        rng = random.Random(0)

        def reseeded():
            rng.seed(get_worker_info().seed)
            return iter(rng.random, None)

        def reshuffled_for_ever():
            while True:
                yield from sharded(rng.sample(range(4), 4))

        streams = (
            reseeded,
            reshuffled_for_ever,
            lambda: sharded(rng.sample(range(99), 99)),
            lambda: sharded(iter(rng.random, None)),
            lambda: (value + random.random() for value in sharded(iter(rng.random, None))),
            lambda: iter(lambda: [rng.random() for _ in range(shard()[1])][shard()[0]], None),
        )
        for number, stream in enumerate(streams):
            with self.subTest(number):
                self.assert_passes(Stream(stream))
