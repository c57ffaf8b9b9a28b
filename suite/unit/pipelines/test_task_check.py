import copy
import math

import torch
from torch import nn
from torch.utils.data import TensorDataset

from goldens.pipelines import DataLoaderConfig, State, SupervisedLearningTask, TaskConfig, test_dataset, test_task
from goldens.pipelines.batches import task_batches
from goldens.pipelines.samples import to_device
from suite.tasks import NextTokenTask, tiny_gpt
from suite.unit.pipelines.support import Indexed, PipelineCase
from suite.unit.pipelines.test_dataset_check import Record
from suite.unit.support.warned import warns


class Regression(SupervisedLearningTask):
    def __init__(self, loss=lambda output: output.square(), dataset=None, workers=0):
        super().__init__(TaskConfig(train_dl=DataLoaderConfig(num_workers=workers)))
        self.loss = loss
        self.dataset = TensorDataset(torch.arange(40.0).view(20, 2)) if dataset is None else dataset
        self.states = []

    def get_dataset(self, phase):
        return self.dataset

    def run_model(self, model, batch, state):
        self.states.append(copy.copy(state))
        return model(batch[0])

    def compute_loss(self, model, batch, state, output):
        return self.loss(output)


class Healthy(PipelineCase):
    def test_next_token_training(self):
        model = tiny_gpt()
        with self.assertLogs("goldens.pipelines", "INFO") as logs:
            report = test_task(NextTokenTask(), model)
        self.assertEqual(report.trainable_parameters, sum(parameter.numel() for parameter in model.parameters()))
        self.assertIn(f"{report.trainable_parameters:,} trainable", logs.output[0])
        self.assertEqual(len(report.losses), 3)
        self.assertLessEqual({"loader", "prefetch", "run_model", "compute_loss", "backward"}, set(report.seconds))

    def test_losses_and_state(self):
        task, model = Regression(lambda output: {"a": output, "metric": torch.tensor(2)}), nn.Linear(2, 1)
        expected = [model(x).mean().item() + 2 for (x,) in task_batches(task, model, 3)]
        torch.testing.assert_close(list(test_task(task, model).losses), expected, rtol=1e-6, atol=1e-5)
        self.assertEqual(task.states[0], State.init_state())
        self.assertEqual(
            [(s.num_steps, s.num_samples, s.phase) for s in task.states], [(n, 4 * n, "train") for n in range(3)]
        )

    def test_the_samples_of_a_batch_that_is_an_object_are_counted(self):
        task, counts = Regression(), []
        task.collate_fn = lambda samples: Record(torch.stack([x for (x,) in samples]))
        task.run_model = lambda model, batch, state: counts.append(state.num_samples) or model(batch.image)
        test_task(task, nn.Linear(2, 1))
        self.assertEqual(counts, [0, 4, 8])

    def test_each_loader_gets_its_own_defaults(self):
        for train, test, expected in ((None, None, [5, 1, 1]), (7, None, [7, 1, 1]), (None, 9, [5, 1, 9])):
            task = Regression()
            task.config.train_dl.batch_size, task.config.test_dl.batch_size = train, test
            test_task(task, nn.Linear(2, 1), default_batch_size=5)
            loaders = (task.config.train_dl, task.config.valid_dl, task.config.test_dl)
            self.assertEqual([loader.batch_size for loader in loaders], expected)
            self.assertEqual([loader.num_workers for loader in loaders], [0, 2, 2])

    def test_batch_order_follows_the_seed_alone(self):
        def order(seed, workers):
            task = Regression(dataset=range(8), workers=workers)
            task.config.seed = seed
            return torch.cat(task_batches(task, None, 9)).tolist()

        self.assertEqual([order(0, 0), order(0, 2)], [[6, 1, 7, 0, 5, 3, 2, 4]] * 2)
        self.assertNotEqual(order(1, 0), order(0, 0))

    def test_without_a_model(self):
        with warns(UserWarning, "no model"):
            report = test_task(Regression(lambda output: output), default_batch_size=20)
        self.assertEqual((report.trainable_parameters, report.losses), (0, (19.5,)))

    def test_the_model_is_left_as_it_was(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
        model[0].weight.grad = torch.ones(2, 2)
        before, modes = copy.deepcopy(model.state_dict()), []
        model.register_forward_pre_hook(lambda module, args: modes.append(module.training))
        with torch.no_grad():
            test_task(Regression(), model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        self.assertEqual((modes, model.training, model[0].bias.grad), ([True] * 3, False, None))
        self.assertEqual(model[0].weight.grad.tolist(), [[1, 1], [1, 1]])

    def test_lazy_and_sparse_layers(self):
        self.assertEqual(test_task(Regression(), nn.LazyLinear(3)).trainable_parameters, 9)
        task = Regression(dataset=TensorDataset(torch.arange(5)))
        self.assertEqual(test_task(task, nn.Embedding(5, 2, sparse=True)).trainable_parameters, 10)

    def test_prefetch_reaches_every_tensor_and_copies_the_containers(self):
        batch = {"a": (torch.ones(1), ["text", Record(torch.ones(1))])}
        moved = to_device(batch, torch.device("meta"))["a"]
        self.assertEqual((moved[0].is_meta, moved[1][0], moved[1][1].image.is_meta), (True, "text", True))
        self.assertFalse(batch["a"][1][1].image.is_meta)

    def test_other_kinds_of_task(self):
        for task in (object(), Regression):
            with self.assertRaises(NotImplementedError):
                test_task(task)

    def test_pytest_does_not_collect_the_checks(self):
        self.assertEqual((test_task.__test__, test_dataset.__test__), (False, False))


class Faults(PipelineCase):
    def assert_found(self, check, pattern, task, model=None):
        model = nn.Linear(2, 1) if model is None else model
        self.assert_fault(check, pattern, test_task, task, model)
        if check is not None:
            test_task(task, model, allow=check)

    def test_loss_that_is_not_finite(self):
        self.assert_found("nonfinite_loss", "compute_loss, batch 0.*NaN", Regression(lambda y: y * math.nan, workers=2))
        self.assert_found("nonfinite_loss", r"loss\['b'\].*inf", Regression(lambda y: {"a": y, "b": y + math.inf}))
        bad_data = TensorDataset(torch.full((4, 2), math.nan))
        self.assert_found("nonfinite_loss", "batch already has NaN", Regression(dataset=bad_data))
        self.assert_fault("nonfinite_loss", "no elements", test_task, Regression(lambda y: y[:0]), nn.Linear(2, 1))

    def test_loss_that_is_not_connected(self):
        for loss in (torch.detach, lambda y: y.detach().requires_grad_(), lambda y: y * 0):
            self.assert_found("disconnected_loss", "not connected to the model", Regression(loss))
        self.assert_found("disconnected_loss", "No parameter", Regression(), nn.Linear(2, 1).requires_grad_(False))
        self.assert_found(None, "float, not a tensor", Regression(lambda y: y.sum().item()))
        self.assert_found(None, "empty dict", Regression(lambda y: {}))

    def test_parameters_without_gradient(self):
        model = nn.Linear(2, 1)
        model.spare = nn.Parameter(torch.ones(1))
        model.spare.grad = torch.ones(1)
        self.assert_found("missing_gradient", "no gradient in 3 batches: spare", Regression(), model)
        model.spare.requires_grad_(False)
        self.assertEqual(test_task(Regression(), model).trainable_parameters, 3)

    def test_zero_gradients_and_branches_taken_by_turns_pass(self):
        adapter = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        nn.init.zeros_(adapter[1].weight)
        self.assertEqual(len(test_task(Regression(), adapter).losses), 3)
        task = Regression()
        task.run_model = lambda model, batch, state: model[state.num_steps % 2](batch[0])
        self.assertEqual(len(test_task(task, nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])).losses), 3)

    def test_gradient_that_is_not_finite(self):
        self.assert_found("nonfinite_gradient", "weight, bias", Regression(lambda y: (y - y.detach()).sqrt()))

    def test_errors_name_their_stage_and_stop_the_workers(self):
        faults = {
            "loader, batch 0 raised ZeroDivisionError": Regression(dataset=Indexed(lambda i: 1 / 0), workers=2),
            "run_model, batch 0 raised": Regression(dataset=TensorDataset(torch.ones(9, 3)), workers=2),
            "compute_loss, batch 0 raised": Regression(lambda y: y.absent, workers=2),
            "backward, batch 0 raised": Regression(lambda y: y.sigmoid().add_(1), workers=2),
            "loader: the training data is empty": Regression(dataset=[], workers=2),
        }
        for pattern, task in faults.items():
            self.assert_found(None, f"Stage {pattern}", task)
