"""fp32's tolerances allow for kernels that round more than this machine's, and still catch a fault."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import goldens
from suite.unit.support.cases import CoreTest


def winograd_matrices():
    """F(4x4, 3x3) by polynomial interpolation at 0, 1, -1, 2, -2 and infinity."""
    points = np.array([0, 1, -1, 2, -2], dtype=float)

    def powers(count):
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.array([*(np.prod([a - b for b in points if b != a]) for a in points), 1])[:, None]
    return powers(4).T, powers(3) / scales, np.round(np.linalg.inv(powers(6)).T * scales)


class Winograd(nn.Conv2d):
    def forward(self, x):
        back, of_weight, of_input = (torch.from_numpy(matrix).to(x) for matrix in winograd_matrices())
        tiles = functional.pad(x, (1, 1, 1, 1)).unfold(2, 6, 4).unfold(3, 6, 4)
        product = torch.einsum(
            "ocij,ncyxij->noyxij", of_weight @ self.weight @ of_weight.T, of_input @ tiles @ of_input.T
        )
        return (back @ product @ back.T).transpose(3, 4).reshape(x.shape) + self.bias[:, None, None]


def convolutions(kind=nn.Conv2d, activation=nn.ReLU, fault=None):
    net = nn.Sequential(*(module for _ in range(3) for module in (kind(64, 64, 3, padding=1), activation())))
    if fault:
        net[2].register_forward_hook(lambda module, args, output: fault(output))
    return net


def through_fp16(x):
    return x if x.dtype is torch.float64 else x + (x.half().float() - x).detach()


def one_by_one(x):
    """The mean of each row, with its terms added in a row in the tensor's own dtype."""
    total = np.cumsum(x.detach().numpy(), -1)[:, -1] / x.shape[-1]
    return torch.from_numpy(total) + (x - x.detach()).mean(-1)


class OtherKernels(CoreTest):
    def test_winograds_convolution_passes_and_a_fault_in_it_fails(self):
        for seed, activation in enumerate([nn.ReLU, nn.GELU] * 2):
            case = partial(goldens.Case, "Convolutions", inputs=lambda: torch.randn(2, 64, 8, 8), seed=seed)
            self.record(case(partial(convolutions, activation=activation)))
            self.verdict("ok", case(partial(convolutions, Winograd, activation)))
            self.verdict("precision", case(partial(convolutions, Winograd, activation, through_fp16)))
            self.verdict("math", case(partial(convolutions, Winograd, activation, lambda x: x * 1.0001)))

    def test_batch_norm_passes_channels_last_on_one_thread(self):
        def model(layout):
            net = nn.Sequential(*(module for _ in range(2) for module in (nn.BatchNorm2d(4), nn.Softplus())))
            net.register_forward_pre_hook(lambda module, args: args[0].contiguous(memory_format=layout))
            return net

        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        case = partial(goldens.Case, "Norms", inputs=lambda: torch.randn(8, 4, 56, 56) + 1, train=True)
        self.record(case(partial(model, torch.contiguous_format)))
        self.verdict("ok", case(partial(model, torch.channels_last)))

    def test_a_sum_passes_in_any_order(self):
        case = partial(goldens.Case, "Mean", inputs=lambda: torch.rand(32, 30_000))
        self.record(case(lambda: partial(torch.mean, dim=-1)))
        self.verdict("ok", case(lambda: one_by_one))
        self.verdict("precision", case(lambda: lambda x: through_fp16(x.mean(-1))))

    def test_batch_norm_over_many_equal_values_passes_in_channels_last(self):
        def case(layout, momentum=0.1):
            def inputs():
                return (8 * (torch.randn(4, 16, 32, 32) - 1).relu()).contiguous(memory_format=layout)

            return goldens.Case("Norm", partial(nn.BatchNorm2d, 16, momentum=momentum), inputs, train=True)

        self.record(case(torch.contiguous_format))
        self.verdict("ok", case(torch.channels_last))
        self.verdict("math", case(torch.channels_last, momentum=0.101))
