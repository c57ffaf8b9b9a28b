from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from suite.unit.support.cases import CoreTest, lossy, scaled_gradient
from suite.unit.support.folders import small_case


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.act(self.up(x))).add_(x)


class Net(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.norm, self.blocks, self.twice = nn.BatchNorm1d(8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 8)
        self.never, self.run = nn.Linear(8, 8), run

    def forward(self, x):
        x = self.norm(x)
        for block in self.blocks:
            x = self.run(block, x)
        return self.twice(self.twice(x).tanh())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).nonzero()[:, 0]
            result = result.index_add(0, rows, expert(x[rows]) * weight[rows, None])
        return result


def on_output(change):
    return lambda module: module.register_forward_hook(lambda module, args, output: change(output))


def on_input(change):
    return lambda module: module.register_forward_pre_hook(lambda module, args: change(args[0]))


FORWARD = on_output(lambda output: output * 1.01)
BACKWARD = on_output(lambda output: scaled_gradient(output, 1.01))


def planted(build, name=None, fault=None):
    def model():
        net = build()
        if fault:
            fault(net.get_submodule(name))
        return net

    return small_case(model, lambda: torch.randn(24, 8), train=True)


class CulpritTest(CoreTest):
    def blames(self, build, name, fault, culprit=None, verdict="math"):
        result = self.verdict(verdict, planted(build, name, fault))
        self.assertEqual(result.culprit, name if culprit is None else culprit, str(result))
        return str(result)

    def test_each_module_answers_for_its_forward_and_backward(self):
        self.record(planted(Net))
        for name in ("", "norm", "blocks.0", "blocks.0.up", "blocks.1.act", "blocks.1.down", "twice"):
            with self.subTest(name):
                self.assertNotIn("only", self.blames(Net, name, FORWARD))
                self.assertIn("(backward only)", self.blames(Net, name, BACKWARD))
        self.passes(planted(Net, "never", FORWARD))

    def test_faults_inside_one_module(self):
        self.record(planted(Net))
        self.blames(Net, "blocks.1.down", on_input(lambda x: x * 1.01))
        self.blames(Net, "blocks.0.up", on_output(lossy), verdict="precision")
        self.blames(Net, "blocks.1.up", lambda module: module.bias.register_hook(lambda gradient: gradient * 2))
        self.assertIn("(buffers only)", self.blames(Net, "norm", lambda module: setattr(module, "momentum", 0.2)))
        self.blames(Net, "twice", on_output(lambda output: output[:-1]), verdict="structure")

    def test_a_caller_answers_for_what_it_hands_over(self):
        def scaling(change):
            return lambda block: setattr(block, "forward", lambda x: block.down(change(block.act(block.up(x)))) + x)

        self.record(planted(Net))
        self.blames(Net, "blocks.1", scaling(lambda x: x * 1.01))
        self.blames(Net, "blocks.1", scaling(lambda x: scaled_gradient(x, 1.01)))

    def test_both_kinds_of_checkpointing(self):
        checkpointed = [partial(Net, partial(checkpoint, use_reentrant=reentrant)) for reentrant in (False, True)]
        for recorded, checked in (*((build, build) for build in checkpointed), (Net, checkpointed[1])):
            self.record(planted(recorded), force=True)
            self.passes(planted(checked))
            for fault in (FORWARD, BACKWARD):
                self.blames(checked, "blocks.0.down", fault)

    def test_routed_experts(self):
        self.record(planted(Experts))
        for fault in (FORWARD, BACKWARD):
            self.blames(Experts, "experts.1", fault)
        self.blames(Experts, "router", on_output(lambda output: output.flip(-1)))

    def test_traces_never_fail_a_check(self):
        def inlined(block, x):
            return nn.functional.linear(block.up(x).relu(), block.down.weight, block.down.bias) + x

        self.record(planted(Net))
        self.passes(planted(partial(Net, inlined)))
        self.blames(partial(Net, inlined), "blocks.1.up", FORWARD)

    def test_a_cell_called_many_times(self):
        class Recurrent(nn.Sequential):
            def forward(self, x):
                for _ in range(50):
                    x = x + 0.1 * self[0](x).tanh()
                return x

        def build():
            return Recurrent(nn.Linear(8, 8))

        self.record(planted(build))
        self.blames(build, "0", FORWARD)
        self.blames(build, "0", BACKWARD)
