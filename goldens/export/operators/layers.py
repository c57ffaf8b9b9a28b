"""Matrix products, softmax and normalisation."""

from collections.abc import Sequence

from goldens.export.expr import Expr, unary
from goldens.export.operators.reductions import Reduction
from goldens.export.operators.step import Step, rule
from goldens.export.program import View


@rule("mm bmm")
def _matmul(step: Step, left: View, right: View) -> View:
    return step.matmul(left, right)


@rule("addmm")
def _addmm(step: Step, bias: View, left: View, right: View, beta: float = 1, alpha: float = 1) -> View:
    product = step.matmul(left, right)
    if beta == 0:  # Torch then ignores the bias, even if it holds NaN.
        return step.result(lambda index: product[index] * alpha)
    return step.result(lambda index: product[index] * alpha + bias.broadcast(index) * beta)


@rule("_softmax _log_softmax")
def _softmax(step: Step, x: View, dim: int, _half_to_float: bool) -> View:
    reduction = Reduction.over(step, x, dim)
    peak = reduction.fold("max", x.__getitem__)

    def shifted(index: list[Expr]) -> Expr:
        return x[index] - peak.broadcast(index)

    total = reduction.fold("add", lambda index: unary("exp", shifted(index)))
    if "log" in str(step.node.target):
        return step.result(lambda index: shifted(index) - unary("log", total.broadcast(index)))
    return step.result(lambda index: unary("exp", shifted(index)) / total.broadcast(index))


def _normalise(step: Step, x: View, moments: Sequence[View], eps: float, gain: View | None, bias: View | None) -> View:
    """All the operands broadcast to `x`."""
    mean, variance = moments

    def element(index: list[Expr]) -> Expr:
        def at(operand: View) -> Expr:
            return operand.broadcast(index).to(x.dtype)

        value = (x[index] - at(mean)) / unary("sqrt", at(variance) + eps)
        value = value * at(gain) if gain else value
        return value + at(bias) if bias else value

    return step.reshape(step.compute(x.shape, x.dtype, element), step.shape)


@rule("native_layer_norm")
def _layer_norm(step: Step, x: View, shape: Sequence[int], gain: View | None, bias: View | None, eps: float) -> View:
    return _normalise(step, x, Reduction.over(step, x, range(-len(shape), 0)).moments(), eps, gain, bias)


@rule("native_group_norm")
def _group_norm(
    step: Step,
    x: View,
    gain: View | None,
    bias: View | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> View:
    grouped = step.reshape(x, (batch, groups, channels // groups, area))
    gain, bias = (each and step.reshape(each, (groups, -1, 1)) for each in (gain, bias))
    return _normalise(step, grouped, Reduction.over(step, grouped, (2, 3)).moments(), eps, gain, bias)


def _per_channel(step: Step, x: View, values: View) -> View:
    return step.reshape(values, (-1, *[1] * (len(x.shape) - 2)))


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    step: Step, x: View, gain: View | None, bias: View | None, mean: View, variance: View, _momentum: float, eps: float
) -> View:
    gain, bias = (each and _per_channel(step, x, each) for each in (gain, bias))
    return _normalise(step, x, [_per_channel(step, x, each) for each in (mean, variance)], eps, gain, bias)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(
    step: Step, x: View, gain: View | None, bias: View | None, _training: bool, momentum: float, eps: float
) -> View:
    mean, variance = Reduction.over(step, x, (0, *range(2, len(x.shape)))).moments()
    return _batch_norm(step, x, gain, bias, mean, variance, momentum, eps)
