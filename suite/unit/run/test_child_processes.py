import multiprocessing
import random
import tempfile
import unittest
from multiprocessing.process import BaseProcess

import numpy as np
import torch
from torch.utils.data import DataLoader

import goldens
from goldens.run.randomness.child_processes import inherited_by_children
from goldens.run.randomness.portable import portable_randomness
from goldens.run.state.environment import isolated, reseed
from suite.unit.support.folders import small_case

DRAWN_AT_IMPORT = torch.rand(2, generator=torch.Generator().manual_seed(0))


class Noise:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        drawn = [DRAWN_AT_IMPORT, torch.rand(2), torch.randperm(5), torch.nn.init.trunc_normal_(torch.empty(2))]
        return [*torch.cat(drawn).tolist(), random.random(), np.random.rand(), str(torch.get_default_dtype())]


def send_unseeded_draws(queue):
    queue.put([torch.rand(()).item(), np.random.rand()])


class ChildProcesses(unittest.TestCase):
    def drawn(self, method, read):
        with isolated("cpu"), portable_randomness(), inherited_by_children(portable_randomness):
            reseed(0, "inputs", "cpu")
            torch.set_default_dtype(torch.float64)
            return read(multiprocessing.get_context(method))

    def assert_as_under_fork(self, read, method):
        if not {"fork", method} <= set(multiprocessing.get_all_start_methods()):
            self.skipTest(f"this platform lacks fork or {method}")
        start = BaseProcess.start
        self.assertEqual(self.drawn(method, read), self.drawn("fork", read))
        self.assertIs(BaseProcess.start, start)

    def test_a_loaders_worker(self):
        def read(context):
            return list(DataLoader(Noise(), None, num_workers=1, multiprocessing_context=context))

        self.assert_as_under_fork(read, "spawn")

    def test_a_plain_process_that_nobody_seeds(self):
        def read(context):
            queue = context.Queue()
            process = context.Process(target=send_unseeded_draws, args=(queue,))
            process.start()
            self.addCleanup(process.join)
            return queue.get(timeout=120)

        self.assert_as_under_fork(read, "forkserver")

    def test_plain_inputs_that_were_recorded_under_fork_pass_under_spawn(self):
        if "fork" not in multiprocessing.get_all_start_methods():
            self.skipTest("this platform lacks fork")

        def case(method):
            def inputs():
                loader = DataLoader(Noise(), None, num_workers=1, multiprocessing_context=method)
                return torch.tensor([sample[2:10] for sample in loader])

            return small_case(inputs=inputs)

        with tempfile.TemporaryDirectory() as folder:
            goldens.record(case("fork"), f"{folder}/golden.h5", [torch.float32])
            result = goldens.check(case("spawn"), f"{folder}/golden.h5")
        self.assertTrue(result, str(result))
