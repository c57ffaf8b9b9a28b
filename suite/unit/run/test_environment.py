"""A run leaves the process, and whatever the user still holds, as it found them."""

import copy
import functools
import random
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np
import torch
from torch import nn

import goldens
from goldens.run.execution import execute
from goldens.run.state.environment import _turn_off_tf32
from goldens.run.subject.builder import with_subject
from goldens.spec.lanes import PRECISIONS, Lane
from suite.unit.support.cases import CoreTest, applied
from suite.unit.support.folders import small_case, small_net

NEW_TF32_API = hasattr(torch.backends, "fp32_precision")
FLAGS = [
    "cuda.matmul.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction_split_k",
    "cudnn.allow_tf32",
    "cudnn.benchmark",
    "cudnn.enabled",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")),
]


def flags():
    found = {}
    for flag in FLAGS:
        with suppress(AttributeError, RuntimeError, AssertionError):  # Absent, or the two TF32 APIs disagree.
            found[flag] = functools.reduce(getattr, flag.split("."), torch.backends)
    with suppress(RuntimeError):
        found["matmul precision"] = torch.get_float32_matmul_precision()
    return found


def process_state():
    return flags() | {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "default dtype": torch.get_default_dtype(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "flash attention": torch.backends.cuda.flash_sdp_enabled(),
        "draws": [
            draw(torch.empty(3), generator=torch.Generator().manual_seed(0)).tolist()
            for draw in (nn.init.normal_, nn.init.trunc_normal_)
        ],
    }


def raising(error):
    def function(_):
        raise error

    return applied(function)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


class GlobalsTest(CoreTest):
    def setUp(self):
        super().setUp()
        stack = ExitStack()
        self.addCleanup(stack.close)
        _turn_off_tf32(stack)

    def leaves_no_trace(self):
        inside = []
        case = applied(lambda x: inside.append(flags()) or nn.functional.dropout(x))
        before = process_state()
        self.record(case)
        self.passes(case)
        for error, raised in ((ValueError, goldens.GoldenError), (KeyboardInterrupt, KeyboardInterrupt)):
            with self.assertRaises(raised):
                goldens.check(raising(error), self.path, dtype=torch.float64)
        self.assertEqual(process_state(), before)
        for seen in inside:
            self.assertEqual([seen[flag] for flag in FLAGS[:3] + FLAGS[4:6]], [False] * 5)

    def test_the_older_tf32_api(self):
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = True
        self.leaves_no_trace()

    def test_allow_tf32(self):
        torch.backends.cuda.matmul.allow_tf32 = True
        self.leaves_no_trace()

    def test_the_newer_tf32_api(self):
        if not NEW_TF32_API:
            self.skipTest("this torch has one API")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
        self.leaves_no_trace()

    def test_the_newer_tf32_api_beside_the_older(self):
        if not NEW_TF32_API:
            self.skipTest("this torch has one API")
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        self.leaves_no_trace()

    def test_flags_that_a_test_suite_has_frozen(self):
        # Importing torch.testing._internal.common_utils does this.
        with mock.patch.dict(torch.backends.flags_frozen.__globals__):
            torch.backends.disable_global_flags()
            self.leaves_no_trace()
            self.record(case := small_case(lambda: nn.GRU(8, 4, 2, dropout=0.5), train=True), force=True)
            self.passes(case)
            self.assertTrue(torch.backends.flags_frozen())

    def test_what_building_a_model_turns_on_is_off_for_the_run_and_afterwards(self):
        def flag(path, value):
            *owners, name = path.split(".")
            return lambda: setattr(functools.reduce(getattr, owners, torch.backends), name, value)

        switches = [lambda: torch.set_float32_matmul_precision("high"), flag("cudnn.benchmark", True)]
        switches += [flag(path, True) for path in FLAGS[:3]] + [flag("cudnn.allow_tf32", True)]
        if NEW_TF32_API:
            switches += [flag(path, "tf32") for path in FLAGS[7:11]]
        exact = with_subject(small_case(), Lane("cpu", "fp32"), lambda _: flags())
        operations = [*FLAGS[:3], *FLAGS[4:6], "cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision"]
        for index, switch in enumerate(switches):
            with self.subTest(index):
                before, case = flags(), small_case(lambda switch=switch: switch() or small_net())
                inside = with_subject(case, Lane("cpu", "fp32"), lambda _: flags())
                self.assertEqual([inside.get(name) for name in operations], [exact.get(name) for name in operations])
                self.assertEqual(flags(), before)

    def test_the_callers_modes_neither_leak_in_nor_get_lost(self):
        self.record(small_case())
        self.addCleanup(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        for mode in (torch.no_grad(), torch.inference_mode, torch.autocast("cpu")):
            with mode() if mode is torch.inference_mode else mode:
                before = process_state()
                self.passes(small_case())
                self.assertEqual(process_state(), before)


class HeldModelTest(CoreTest):
    def test_a_held_model_is_left_unchanged(self):
        for weights in ("seeded", "keep"):
            with self.subTest(weights):
                model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)).eval()
                model(torch.ones(4, 8)).sum().backward()
                state, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad
                case = small_case(lambda model=model: model, weights=weights, train=True)
                self.record(case, (torch.float32, torch.bfloat16), force=True)
                self.passes(case, (torch.bfloat16, torch.float32))
                torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
                self.assertIs(model[0].weight.grad, gradient)
                self.assertFalse(model.training)

    def test_a_held_model_that_writes_to_its_weights_is_left_unchanged(self):
        model = nn.Embedding(6, 20, max_norm=1.0)
        weight = model.weight.detach().clone()
        case = small_case(lambda: model, lambda: torch.arange(6), weights="keep")
        self.record(case, None)
        self.passes(case, (torch.float32, torch.bfloat16, torch.float64))
        self.assertTrue(torch.equal(model.weight, weight))

    def test_a_held_model_of_any_size_may_write_to_its_weights_in_eval_mode(self):
        for width in (8, 2048):
            model = Clamped(width, width)
            weight = model.weight.detach().clone()
            case = small_case(lambda m=model: m, lambda n=width: torch.randn(2, n), weights="keep", gradients="none")
            self.record(case, [torch.float32], force=True)
            self.passes(case, [torch.float32])
            self.assertTrue(torch.equal(model.weight, weight))

    def test_a_cached_model_keeps_its_weights_from_lane_to_lane(self):
        self.record(small_case(weights="keep"), None)
        self.passes(small_case(functools.cache(small_net), weights="keep"), (torch.bfloat16, torch.float32))

    def test_held_inputs_are_left_unchanged(self):
        x = torch.linspace(-1, 1, 32)
        self.record(small_case(lambda: nn.ReLU(inplace=True), lambda: x))
        self.assertEqual((x[0].item(), x.requires_grad), (-1, False))


class DeviceTest(CoreTest):
    def test_everything_reaches_the_lanes_device(self):
        def build():
            model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
            model.register_buffer("table", torch.ones(3), persistent=False)
            return model

        def run(subject):
            self.assertTrue(subject.module.table.is_meta)
            return execute(subject, draws=True).tensors

        for precision in PRECISIONS[:4]:
            lane = Lane("meta", precision)
            tensors = with_subject(small_case(build, train=True), lane, run)
            for key in ("output", "grad 0.weight", "input_grad 0", "buffer 1.running_var"):
                self.assertEqual((tensors[key].device.type, tensors[key].dtype), ("meta", lane.dtype), key)

    def test_a_recurrent_layer_in_eval_mode_is_kept_from_cudnn(self):
        for model, options, enabled in (
            (lambda: nn.LSTM(8, 4), {}, False),
            (lambda: nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 4)), {"gradients": "parameters"}, False),
            (lambda: nn.LSTM(8, 4), {"train": True}, True),
            (lambda: nn.LSTM(8, 4), {"gradients": "none"}, True),
            (small_net, {}, True),
        ):
            with self.subTest(options=options, enabled=enabled):
                case = small_case(model, **options)
                self.assertIs(with_subject(case, Lane("cpu", "fp32"), lambda _: torch.backends.cudnn.enabled), enabled)
                self.assertTrue(torch.backends.cudnn.enabled)

    def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(self):
        case = small_case(nn.Identity, lambda: (nn.utils.rnn.pack_sequence([torch.randn(3, 8), torch.randn(2, 8)]),))
        (packed,) = with_subject(case, Lane("meta", "fp32"), lambda subject: subject.inputs)
        self.assertTrue(packed.data.is_meta)
        self.assertEqual(packed.batch_sizes.tolist(), [2, 2, 1])

    def test_an_absent_device_is_unavailable(self):
        self.record(small_case())
        with (
            mock.patch("torch.cuda.is_available", return_value=False),
            self.assertRaisesRegex(goldens.Unavailable, "no cuda device"),
        ):
            goldens.check(small_case(), self.path, "cuda")
