import importlib.util
import multiprocessing
import unittest

from torch.utils.data import Dataset, IterableDataset, get_worker_info


def needs(module):
    return unittest.skipUnless(importlib.util.find_spec(module), f"{module} is not installed")


def shard():
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


class Indexed(Dataset):
    def __init__(self, sample, length=12):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


class SizedStream(Stream):
    def __init__(self, samples, length):
        super().__init__(samples)
        self.length = length

    def __len__(self):
        return self.length


class PipelineCase(unittest.TestCase):
    """Fails any test that leaves a process running."""

    def setUp(self):
        self.earlier = set(multiprocessing.active_children())
        if multiprocessing.get_start_method() != "fork" and "fork" in multiprocessing.get_all_start_methods():
            # The planted faults are lambdas, which cannot be pickled.
            self.addCleanup(multiprocessing.set_start_method, multiprocessing.get_start_method(), force=True)
            multiprocessing.set_start_method("fork", force=True)

    def tearDown(self):
        self.assert_no_workers()

    def assert_no_workers(self):
        self.assertEqual(set(multiprocessing.active_children()) - self.earlier, set())

    def assert_fault(self, check, pattern, function, *args, **kwargs):
        # Not assertRaises: it clears the traceback, which would free a leaked loader for us.
        try:
            function(*args, **kwargs)
        except AssertionError as error:
            self.assert_no_workers()
            self.assertRegex(str(error), pattern)
            self.assertEqual(error.check, check)
        else:
            self.fail(f"the fault was missed: {pattern}")
