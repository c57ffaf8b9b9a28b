"""Models that differentiate their own layers, with autograd or with torch.func."""

import torch
from torch import nn

from suite.unit.support.cases import CoreTest, Wired, scaled_gradient
from suite.unit.support.folders import small_case


class Sine(torch.autograd.Function):
    """Its first and its second derivative can each be made wrong by a factor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, first, second):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.first, ctx.second = inputs[1:]

    @staticmethod
    def backward(ctx, gradient):
        return Sine.jvp(ctx, gradient), None, None

    @staticmethod
    def jvp(ctx, tangent, *_):
        return tangent * scaled_gradient(ctx.saved_tensors[0].cos(), ctx.second) * ctx.first


def with_autograd(net, x):
    with torch.enable_grad():
        x = x.requires_grad_()
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]


DERIVATIVES = {
    "autograd": with_autograd,
    "grad": lambda net, x: torch.func.grad(lambda x: net(x).sum())(x),
    "vmap of jacrev": lambda net, x: torch.func.vmap(torch.func.jacrev(net))(x),
    "jvp": lambda net, x: torch.func.jvp(net, (x,), (torch.ones_like(x),))[1],
}


def case(derivative, first=1, second=1, value=1):
    def build():
        sine = Wired(lambda m, x: Sine.apply(x, first, second) * value)
        net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), sine, nn.Linear(32, 2))
        return Wired(lambda m, x: derivative(m.net, x), net=net)

    return small_case(build, lambda: torch.randn(16, 8))


class InnerDerivatives(CoreTest):
    def test_no_step_is_noisy_and_each_fault_is_placed(self):
        for name, derivative in DERIVATIVES.items():
            self.record(case(derivative), None, force=True)
            with self.subTest(name):
                self.assertNotRegex(str(self.recording), "NOISY|end to end|no module")
                self.passes(case(derivative), (torch.float32, torch.float16, torch.bfloat16))
            for fault in ("first", "second", "value"):
                with self.subTest(name, fault=fault):
                    self.assertEqual(self.verdict("math", case(derivative, **{fault: 1.1})).culprit, "net.3")
