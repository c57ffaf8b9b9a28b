"""The stand-in refuses what a GPU refuses, and counts what it says it counts."""

import unittest

import torch

from suite.pretend_cuda.tools import counting, playing, stand_in_only


@stand_in_only
class StandInTest(unittest.TestCase):
    def test_host_and_device_tensors_do_not_mix(self):
        with self.assertRaisesRegex(RuntimeError, "two devices"):
            torch.ones(2, device="cuda") + torch.ones(2)
        with self.assertRaisesRegex(TypeError, "numpy"):
            torch.ones(2, device="cuda").numpy()

    def test_unwritten_memory_is_nan(self):
        self.assertTrue(torch.empty(3, device="cuda").isnan().all())

    def test_storage_can_be_shared(self):
        x = torch.arange(6.0, device="cuda")
        x.new_empty(0).set_(x.untyped_storage(), 1, (3,), (2,)).zero_()
        self.assertEqual(x.tolist(), [0, 0, 2, 0, 4, 0])

    def test_launches_reads_and_uploads_are_counted(self):
        with counting() as counts:
            x = torch.ones(4).cuda()
            x.sin().cos().cpu()
            x[0].item()
        self.assertEqual((counts.launches, counts.reads, counts.uploads), (2, 2, 1))

    def test_a_played_kernel_lasts_for_its_block(self):
        x = torch.zeros(1, device="cuda")
        with playing({"sin": torch.cos}):
            self.assertEqual(x.sin().item(), 1)
        self.assertEqual(x.sin().item(), 0)

    def test_its_generator_repeats_itself_and_differs_from_the_cpus(self):
        def draw(device):
            return torch.rand(4, device=device, generator=torch.Generator(device).manual_seed(0)).tolist()

        self.assertEqual(draw("cuda"), draw("cuda"))
        self.assertNotEqual(draw("cuda"), draw("cpu"))
