import itertools
import multiprocessing
import random
import unittest
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import goldens
from goldens.harness.cases.classes import declared_by
from goldens.pipelines import DatasetCase, SupervisedLearningTask, TaskCase
from suite.tasks import CartPoleTask, cartpole_policy
from suite.unit.pipelines.support import Indexed, PipelineCase, needs
from suite.unit.support.folders import WIDE, FolderTest


def dataset_case(make, **options):
    class Data(DatasetCase, **options):
        def dataset(self):
            return make()

    return declared_by(Data)[0].case


def task_case(make, build=lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), **methods):
    methods |= {"task": lambda self: make(), "model": lambda self: build()}
    return declared_by(type("Training", (TaskCase,), methods))[0].case


class Regression(SupervisedLearningTask):
    def __init__(self, shift=0.0, penalty=0.1):
        self.shift, self.penalty = shift, penalty
        self.config.train_dl.num_workers = 0

    def get_dataset(self, phase):
        return TensorDataset(torch.randn(16, 8), torch.randn(16, 2) + self.shift)

    def run_model(self, model, batch, state):
        return model(batch[0])

    def compute_loss(self, model, batch, state, output):
        return {"fit": (output - batch[1]).square(), "size": self.penalty * output.square().mean()}


def noisy_pair(index):
    return torch.rand(8) + index, torch.randn(2)


def noisy_loader(start_method):
    return DataLoader(Indexed(noisy_pair), 2, shuffle=True, num_workers=1, multiprocessing_context=start_method)


@unittest.skipUnless("forkserver" in multiprocessing.get_all_start_methods(), "this platform can only spawn")
class StartMethods(FolderTest):
    """A golden that was recorded with forked workers passes with workers that inherit nothing."""

    def test_a_dataset_whose_loader_is_hidden_in_a_generator(self):
        def case(start_method):
            return dataset_case(lambda: (batch for batch in noisy_loader(start_method)))

        goldens.record(case("fork"), self.path)
        self.assertEqual(goldens.check(case("spawn"), self.path).verdict, "ok")

    def test_a_task(self):
        def case(start_method):
            return task_case(type("Noisy", (Regression,), {"get_dataset": lambda *_: noisy_loader(start_method)}))

        goldens.record(case("fork"), self.path, WIDE)
        self.assertEqual(goldens.check(case("forkserver"), self.path).verdict, "ok")


class Datasets(PipelineCase, FolderTest):
    def setUp(self):
        PipelineCase.setUp(self)
        FolderTest.setUp(self)

    def checked(self, before, after, **options):
        goldens.record(dataset_case(before, **options), self.path, force=True)
        self.assertTrue(goldens.check(dataset_case(before, **options), self.path).ok)
        return goldens.check(dataset_case(after, **options), self.path)

    def test_one_integer_off_by_one_is_caught_whole_or_sketched(self):
        tokens = torch.arange(3000).view(3, -1) + 2**40
        changed = tokens.clone()
        changed[2, 7] += 1
        for budget in (0, None):
            result = self.checked(lambda: tokens, lambda: changed, budget=budget)
            self.assertEqual((result.verdict, result.culprit), ("changed", None))
            self.assertRegex(str(result), r"output sample2 +\d +0 elements")

    def test_floats_may_differ_by_rounding_only(self):
        def scaled(factor):
            return lambda: TensorDataset(torch.randn(4, 50) * factor)

        self.assertTrue(self.checked(scaled(1), scaled(1 + 1e-7)).ok)
        self.assertEqual(self.checked(scaled(1), scaled(1 + 1e-5)).verdict, "changed")

    def test_another_dtype_or_key_is_a_change_of_structure(self):
        for other in ({"x": torch.ones(2, dtype=torch.int32)}, {"y": torch.ones(2, dtype=torch.int64)}):
            result = self.checked(lambda: [{"x": torch.ones(2, dtype=torch.int64)}], lambda other=other: [other])
            self.assertEqual(result.verdict, "structure")

    def test_samples_says_how_far_to_read(self):
        self.assertTrue(self.checked(lambda: [1, 2, 3, 4], lambda: [1, 2, 3, 5]).ok)
        self.assertFalse(self.checked(lambda: [1, 2, 3, 4], lambda: [1, 2, 3, 5], samples=4).ok)

    def test_a_shuffled_loader_with_workers_is_seeded_and_read_once(self):
        make = mock.Mock(
            side_effect=lambda: DataLoader(Indexed(lambda i: torch.rand(3) + i), 2, shuffle=True, num_workers=2)
        )
        goldens.record(dataset_case(make), self.path)
        make.reset_mock()
        self.assertTrue(goldens.check(dataset_case(make), self.path).ok)
        self.assertEqual(make.call_count, 1)

    def test_complex_data_must_repeat_exactly(self):
        readings = itertools.count()
        case = dataset_case(lambda: [torch.tensor([1j, 2], dtype=torch.complex128) * (1 + 1e-9 * next(readings))])
        with self.assertRaisesRegex(goldens.GoldenError, "two readings of its data give different values"):
            goldens.record(case, self.path)

    def test_unseeded_data_is_refused_at_recording(self):
        class Unseeded(Regression):
            def get_dataset(self, phase):
                return TensorDataset(torch.randn(16, 8) + random.SystemRandom().random(), torch.randn(16, 2))

        for case in (dataset_case(lambda: Unseeded().get_dataset("train")), task_case(Unseeded)):
            with self.assertRaisesRegex(goldens.GoldenError, "two readings of its data give different values"):
                goldens.record(case, self.path)

    def test_float8_and_complex_nan_are_repeatable(self):
        for sample in (torch.arange(4.0).to(torch.float8_e4m3fn), torch.tensor([complex("nan"), 1j, 2])):
            with self.subTest(str(sample.dtype)):
                other = torch.ones(len(sample)).to(sample.dtype)
                self.assertFalse(self.checked(lambda x=sample: [x], lambda x=other: [x], allow=["nan"]).ok)

    def test_an_empty_dataset_is_refused(self):
        with self.assertRaisesRegex(goldens.GoldenError, r"dataset\(\) is empty"):
            goldens.record(dataset_case(list), self.path)


class Tasks(PipelineCase, FolderTest):
    def setUp(self):
        PipelineCase.setUp(self)
        FolderTest.setUp(self)

    def test_a_changed_batch_loss_and_model_are_told_apart(self):
        goldens.record(task_case(Regression), self.path, WIDE)
        self.assertTrue(goldens.check(task_case(Regression), self.path).ok)
        data = goldens.check(task_case(lambda: Regression(shift=0.01)), self.path)
        self.assertEqual(data.verdict, "setup")
        self.assertIn("input batch.1 has other values", str(data))
        loss = goldens.check(task_case(lambda: Regression(penalty=0.11)), self.path)
        self.assertEqual(loss.verdict, "math")
        self.assertIn("output terms.size", str(loss))
        self.assertIn("grad 0.weight", str(loss))
        other = task_case(Regression, lambda: nn.Sequential(nn.Linear(8, 8), nn.Softsign(), nn.Linear(8, 2)))
        self.assertEqual(goldens.check(other, self.path).culprit, "1")

    def test_outputs_chooses_from_the_models_output(self):
        goldens.record(task_case(Regression, outputs=lambda self, output, batch: output[:1]), self.path, WIDE)
        self.assertIn("output model had shape [1, 2]", str(goldens.check(task_case(Regression), self.path)))

    @needs("gymnasium")
    def test_one_policy_acts_for_every_lane(self):
        policies = []

        class Watched(CartPoleTask):
            def collect_samples(self, model, *args, **kwargs):
                policies.append(model[0].weight.detach().clone())
                return super().collect_samples(model, *args, **kwargs)

        class Gravity(CartPoleTask):
            def get_environment(self):
                environment = super().get_environment()
                environment.unwrapped.gravity = 9.9
                return environment

        goldens.record(task_case(Watched, cartpole_policy), self.path)
        self.assertTrue(goldens.check(task_case(Watched, cartpole_policy), self.path, dtype=torch.bfloat16).ok)
        self.assertEqual([weight.dtype for weight in policies], [torch.float32] * 3)
        self.assertTrue(torch.equal(policies[0], policies[-1]))
        self.assertEqual(goldens.check(task_case(Gravity, cartpole_policy), self.path).verdict, "setup")


class Declaring(unittest.TestCase):
    def test_the_bases_have_no_tests(self):
        for base in (DatasetCase, TaskCase):
            self.assertEqual(unittest.TestLoader().getTestCaseNames(base), [])

    def test_a_missing_method_fails(self):
        for base, wanted in ((DatasetCase, "dataset()"), (TaskCase, "task() and model()")):
            result = unittest.TestResult()
            unittest.TestLoader().loadTestsFromTestCase(type("Slip", (base,), {})).run(result)
            self.assertIn(f"Slip tests nothing: define {wanted}.", result.failures[0][1])

    def test_what_would_do_nothing_is_refused(self):
        with self.assertRaisesRegex(goldens.GoldenError, r"inputs\(\) would do nothing"):
            task_case(Regression, inputs=lambda self: ())
        with self.assertRaisesRegex(goldens.GoldenError, "samples=0 is not valid"):
            dataset_case(list, samples=0)
