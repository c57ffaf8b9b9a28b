"""A loop runs as it was written: with its copies of the model, its loss scale, its yields and its compiled code."""

import copy
import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim import swa_utils

import goldens
from goldens.spec.keys import Kind
from goldens.spec.loop_keys import Part, step_key
from goldens.store import limits
from suite.unit.loops.test_kinds_of_loop import BF16, FP16, FP32, case, loss_of, net, plain
from suite.unit.support.cases import CoreTest

ALL = (torch.float64, FP32, FP16, BF16)


def averaged_model(model, decay):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    average.update_parameters(model)
    return lambda: average.update_parameters(model)


def blending(shadows, weights, decay):
    return lambda: [shadow.lerp_(weight, 1 - decay) for shadow, weight in zip(shadows(), weights(), strict=True)]


def rebuilt_model(model, decay):
    teacher = net()
    teacher.load_state_dict(model.state_dict())
    return blending(teacher.parameters, model.parameters, decay)


def one_layer(model, decay):
    return blending(copy.deepcopy(model[2]).parameters, model[2].parameters, decay)


def in_a_list(model, decay):
    shadows = [weight.detach().clone() for weight in model.parameters()]
    return blending(lambda: shadows, model.parameters, decay)


def in_a_vector(model, decay):
    flat = parameters_to_vector(model.parameters()).detach()
    return lambda: flat.lerp_(parameters_to_vector(model.parameters()), 1 - decay)


class Shadows:
    """It replaces its dict at each update."""

    def __init__(self, model, decay, start=torch.clone):
        self.model, self.decay = model, decay
        self.values = {name: start(value) for name, value in sorted(model.state_dict().items())}

    def __call__(self):
        now = self.model.state_dict()
        self.values = {name: self.decay * old + (1 - self.decay) * now[name] for name, old in self.values.items()}


def averaging(model, make, decay=0.9, updates=(0, 1, 2)):
    optimizer, update = torch.optim.Adam(model.parameters(), 0.01), make(model, decay)
    for step, x in enumerate(torch.randn(3, 8, 4)):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
        with torch.no_grad():
            if step in updates:
                update()


class LoopTest(CoreTest):
    def fails(self, wrong, words, dtype=FP32):
        result = goldens.check(wrong, self.path, dtype=dtype)
        self.assertFalse(result.ok)
        self.assertIn(words, str(result))
        return result


class CopiesTest(LoopTest):
    def test_each_way_of_keeping_an_average_is_checked(self):
        from_zeros = partial(Shadows, start=torch.zeros_like)
        for make in (averaged_model, rebuilt_model, one_layer, in_a_list, in_a_vector, Shadows, from_zeros):
            with self.subTest(make):
                self.path.unlink(missing_ok=True)
                self.record(case(averaging, make=make), [FP32])
                self.passes(case(averaging, make=make), [FP32])
                result = self.fails(case(averaging, make=make, decay=0.89), "moving average, has other weights")
                self.assertEqual((result.step, result.stage), (0, "after step"))
                self.assertEqual(self.fails(case(averaging, make=make, updates=(0, 1)), "a copy of the").step, 2)

    def test_an_average_may_move_to_another_holder_but_not_go_or_come(self):
        self.record(case(averaging, make=averaged_model), ALL)
        for make in (averaged_model, in_a_list, Shadows):
            self.passes(case(averaging, make=make), ALL)
        for decay in (0.0, 1.0):
            self.fails(case(averaging, make=in_a_list, decay=decay), "a copy of the model", BF16)
        without = case(averaging, make=lambda model, decay: tuple)
        self.fails(without, "no longer updates a copy")
        goldens.record(without, self.path, [FP32])
        self.fails(case(averaging, make=in_a_list), "now updates a copy")

    def test_an_average_that_moves_less_than_fp32_rounds_passes(self):
        slow = case(averaging, make=in_a_list, decay=0.99999)
        self.record(slow, ALL)
        self.passes(slow, ALL)

    def test_checkpoints_and_kept_gradients_are_no_averages(self):
        def logging(model, decay):
            kept = []
            return lambda: kept.extend(
                [
                    copy.deepcopy(model),
                    {name: value.half() for name, value in model.state_dict().items()},
                    [weight.grad.clone() for weight in model.parameters()],
                ]
            )

        golden = self.record(case(averaging, make=logging), ALL)
        self.assertNotIn(Part.AVERAGE, {step_key(key).part for key in golden.of_kind(Kind.STEP)})
        self.passes(case(averaging, make=logging), ALL)


def scaling(model, lane, fault=None):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), None
    average = in_a_list(model, 0.5)
    for step, x in enumerate(torch.randn(14, 8, 4)):
        if scaler is None or fault == "anew" or (fault == "anew in each epoch" and step % 2 == 0):
            scaler = torch.amp.GradScaler("cpu", enabled=lane.precision == "fp16")
        scaler.scale(10 * loss_of(model, x)).backward()
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update(before if fault == "fixed" else None)
        if fault != "stale gradients" or scaler.get_scale() >= before:
            optimizer.zero_grad()
        with torch.no_grad():
            average()


class ScalerTest(LoopTest):
    def test_a_scaler_must_get_over_its_overflows(self):
        self.record(case(scaling), [FP16])
        self.assertIn("judged with a scale of at most", str(self.verdict("ok", case(scaling), FP16)))
        for fault in ("anew", "anew in each epoch", "fixed"):
            self.fails(case(scaling, fault=fault), "the loss scale did not fall below", FP16)
        self.fails(case(scaling, fault="stale gradients"), "Clear the gradients", FP16)

    def test_a_scale_that_never_falls_cannot_be_recorded(self):
        with self.assertRaisesRegex(goldens.GoldenError, "did not fall below 65536"):
            self.record(case(scaling, fault="anew"), [FP16])


def accumulating(model, parts):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for batch in torch.randn(4, 8, 4):
        for x in batch.chunk(parts):
            (loss_of(model, x) / parts).backward()
        optimizer.step()
        optimizer.zero_grad()


class EqualLoopsTest(LoopTest):
    def test_a_yield_needs_a_counterpart(self):
        def telling(tell):
            def loop(model):
                return (tell(told["loss"]) for told in plain(model))

            return goldens.Case("Form", net, loop=loop, same_as=case(plain))

        self.record(case(plain), [FP32])
        for tell in (lambda loss: None, lambda loss: loss, lambda loss: {"objective": loss}):
            self.passes(telling(tell), [FP32])
        for tell in (lambda loss: {"objective": 2 * loss}, lambda loss: {"loss": loss, "rate": 0.01}):
            self.fails(telling(tell), "equals nothing that Loop yields")

    def test_rounding_may_take_a_gradients_element_across_zero(self):
        """Adam then moves that weight the other way. No jittered run meets it."""

        def flipping(model, flips):
            optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-12)
            for x in torch.randn(4, 8, 4):
                loss_of(model, x).backward()
                if not optimizer.state:
                    model[0].weight.grad[0, 0] = -1e-7 if flips else 1e-7
                optimizer.step()
                optimizer.zero_grad()

        for seed in range(3):
            right = replace(case(flipping, flips=False), seed=seed)
            goldens.record(right, self.path, [FP16], force=True)
            self.passes(replace(case(flipping, flips=True), seed=seed), [FP16])

    def test_dropout_under_another_cut_is_refused_with_the_reason(self):
        def dropping():
            return net().append(nn.Dropout(0.2))

        whole = case(accumulating, dropping, parts=1)
        self.record(whole, [FP32])
        with self.assertRaisesRegex(goldens.GoldenError, "cuts its batches in another way.*Set dropout to 0"):
            goldens.check(replace(case(accumulating, dropping, parts=2), same_as=whole), self.path)


class LimitTest(LoopTest):
    def test_an_endless_loop_is_refused_when_it_passes_the_limit_on_keys(self):
        def endless(model):
            for taken[0] in itertools.count():
                yield from plain(model, steps=1)

        taken = [0]
        with mock.patch.object(limits, "MAX_TENSORS", 100), self.assertRaisesRegex(goldens.GoldenError, "fewer steps"):
            self.record(case(endless), [FP32])
        self.assertLess(taken[0], 10)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net().insert(2, nn.Dropout(0.1))

    def forward(self, x):
        return self.layers(x)


def compiling(model, form, backend):
    compiled = partial(torch.compile, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss, update = partial(loss_of, model), optimizer.step
    if form == "model":
        loss = partial(loss_of, compiled(model, fullgraph=True))
    elif form == "in place":
        model.compile(backend=backend)
    elif form == "part":
        model.layers = compiled(model.layers, fullgraph=True)
    elif form == "loss":
        loss = partial(compiled(loss_of, fullgraph=True), model)
    elif form == "optimiser":
        update = compiled(lambda: optimizer.step())

    def step(x):
        optimizer.zero_grad()
        value = loss(x)
        value.backward()
        update()
        return value.detach()

    for x in torch.randn(3, 8, 4):
        yield (compiled(step) if form == "step" else step)(x)


class CompiledTest(LoopTest):
    def backend(self, gain):
        def compiler(graph, inputs):
            def run(*given):
                results = graph(*given)
                self.graphs_run += 1
                return [each * gain if each.requires_grad and not each.is_leaf else each for each in results]

            return run

        self.graphs_run = 0
        return compiler

    def setUp(self):
        super().setUp()
        self.addCleanup(torch.compiler.reset)

    def test_compiled_code_runs_compiled_and_under_autocast(self):
        self.record(case(compiling, Block, form=None, backend=None), [FP32, BF16])
        for form, dtype in itertools.product(("model", "in place", "part", "loss", "step"), (FP32, BF16)):
            with self.subTest(form=form, dtype=dtype):
                right, wrong = (case(compiling, Block, form=form, backend=self.backend(gain)) for gain in (1, 1.5))
                result = self.verdict("ok", right, dtype)
                self.assertGreaterEqual(self.graphs_run, 3)
                self.assertEqual(max(finding.error for finding in result.findings) > 1e-3, dtype == BF16)
                self.fails(wrong, "compiled", dtype)

    def test_a_compiled_optimiser_is_watched(self):
        self.record(case(compiling, Block, form=None, backend=None), [FP32])
        self.passes(case(compiling, Block, form="optimiser", backend=self.backend(1)), [FP32])
        self.assertGreaterEqual(self.graphs_run, 3)

    def test_recording_does_not_take_a_miscompilation_for_noise(self):
        with self.assertRaisesRegex(goldens.GoldenError, "where eager code needs"):
            self.record(case(compiling, Block, form="step", backend=self.backend(1.05)), [FP32])
        right = case(compiling, Block, form="step", backend=self.backend(1))
        self.record(right, [FP32, BF16])
        self.passes(right, [FP32, BF16])
