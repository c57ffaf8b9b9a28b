import math
import unittest
from unittest import mock

import torch

from goldens.base.errors import Unavailable
from goldens.timing.gate import allowed_ratio, gate
from goldens.timing.hardware import hardware_kind, model_in_cpuinfo
from goldens.timing.ratio import TimeRatio, ratio_of_timers


def between(low, high):
    return TimeRatio((low + high) / 2, low, high, 40)


class GateTest(unittest.TestCase):
    def test_a_stored_ratio_allows_ten_percent(self):
        verdicts = {
            (0.1, 0.2): "ok",
            (0.54, 0.55): "ok",
            (0.5, 0.56): "inconclusive",
            (0.55, 9): "inconclusive",
            (0.551, 0.56): "slower",
            (0.551, 9): "slower",
        }
        self.assertEqual({ends: gate(between(*ends), stored=0.5) for ends in verdicts}, verdicts)

    def test_a_declared_limit_allows_nothing_more(self):
        verdicts = {(0.9, 1): "ok", (1, 1.05): "inconclusive", (1.01, 1.05): "slower"}
        self.assertEqual({ends: gate(between(*ends), limit=1) for ends in verdicts}, verdicts)

    def test_the_stricter_of_the_two_applies(self):
        self.assertEqual(allowed_ratio(stored=1, limit=1.05), 1.05)
        self.assertEqual(allowed_ratio(stored=1, limit=2), 1.1)

    def test_a_gate_that_could_never_fail_is_refused(self):
        for bounds in ({}, {"stored": math.nan}, {"limit": math.inf}, {"stored": 0}):
            with self.subTest(str(bounds)), self.assertRaises(ValueError):
                gate(between(1, 2), **bounds)

    def test_gates_a_measurement(self):
        for seconds, verdict in ((1, "ok"), (1.09, "ok"), (1.25, "slower")):
            measured = ratio_of_timers(lambda seconds=seconds: seconds, lambda: 2, limit=allowed_ratio(stored=0.5))
            self.assertEqual(gate(measured, stored=0.5), verdict)


class HardwareKindTest(unittest.TestCase):
    def test_changes_with_what_changes_speed(self):
        kinds = set()
        for threads, capability, halves in (
            (1, "AVX2", ()),
            (8, "AVX2", ()),
            (1, "AVX512", ()),
            (1, "AVX512", (torch.bfloat16,)),
        ):
            with (
                mock.patch("torch.get_num_threads", return_value=threads),
                mock.patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
                mock.patch("goldens.timing.hardware.cpu_half_matmul_dtypes", return_value=halves),
            ):
                kinds.update((hardware_kind("cpu"), hardware_kind(torch.device("cpu"))))
        self.assertEqual(len(kinds), 4)

    def test_keeps_the_model_and_nothing_that_varies(self):
        x86 = "processor\t: 0\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon\ncpu MHz\t: 2499.9\n\nmodel\t: 1\n"
        arm = "processor\t: 0\nBogoMIPS\t: 243.75\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c\n\nSerial\t: 00ab\n"
        self.assertEqual([model_in_cpuinfo(text) for text in (x86, arm, "")], ["Xeon (6-85)", "(0x41-0xd0c)", ""])

    def test_a_gpu_goes_by_its_name(self):
        two_cards = {"is_available": lambda: True, "device_count": lambda: 2}
        with mock.patch.multiple(torch.cuda, **two_cards, get_device_name=lambda d: f"Card {d.index}"):
            self.assertEqual(hardware_kind("cuda:1"), "Card 1")
        with mock.patch("torch.cuda.is_available", lambda: False), self.assertRaises(Unavailable):
            hardware_kind("cuda")
        with self.assertRaisesRegex(Unavailable, "meta"):
            hardware_kind("meta")
