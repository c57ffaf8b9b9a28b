"""What goldens asks of an accelerator that is not CUDA, and of Windows."""

import ntpath
import unittest
from unittest import mock

import torch

from goldens.base import paths
from goldens.base.devices import synchronize
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.state.environment import isolated, reseed
from goldens.run.subject.weights import Jitter
from goldens.spec.lanes import has_device
from goldens.timing.hardware import hardware_kind


class AcceleratorTest(unittest.TestCase):
    def test_each_is_driven_through_the_functions_that_its_own_module_has(self):
        for name in ("mps", "xpu", "mtia"):
            module = mock.create_autospec(getattr(torch, name))
            module.device_count.return_value = 1
            with self.subTest(name), mock.patch("torch.get_device_module", return_value=module):
                with mock.patch.object(torch, name, module):
                    self.assertTrue(has_device(name))
                    self.assertTrue(hardware_kind(name))
                with isolated(name):
                    reseed(0, "run", name)
                    synchronize(name)
                module.synchronize.assert_called_once()
                module.set_rng_state.assert_called_once_with(module.get_rng_state.return_value, 0)

    def test_a_disturbed_probability_stays_one(self):
        chances = 1 - torch.logspace(-16, 0, 500, dtype=torch.float64)
        for draw in range(4):
            for moving in (Disturbance(0.03, draw), Disturbance(-0.03, draw), Jitter(0.03, draw)):
                moved = moving.applied(chances, "p")
                self.assertTrue(((moved >= 0) & (moved <= 1)).all())
                self.assertFalse(torch.equal(moved, chances))


class WindowsTest(unittest.TestCase):
    def test_a_path_on_another_drive_stays_whole(self):
        with mock.patch.object(paths, "os", mock.Mock(path=ntpath)):
            self.assertEqual(paths.relative_path(r"D:\tests\a.py", r"C:\project"), r"D:\tests\a.py")
            self.assertEqual(paths.relative_path(r"C:\project\a.py", r"C:\project"), "a.py")
