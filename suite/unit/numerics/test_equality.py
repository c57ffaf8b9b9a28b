import random
import unittest
from unittest import mock

import torch

from goldens.numerics.equality import equal_on_cpu, equal_pairs


def pairs(seed):
    """Tensors of any dtype, offset and strides, each with a copy in which one element may differ."""
    choices = random.Random(seed)
    for _ in range(60):
        dtype = choices.choice([torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64])
        rows, width, offset = choices.choice([1, 4]), choices.choice([1, 3, 8]), choices.randrange(3)
        first = torch.ones(offset + rows * width, dtype=dtype)[offset:].view(rows, width)
        first = choices.choice([first, first.T, first[0, 0], first[:, 0], first[:1].expand(2, width)])
        second, same = first.clone(memory_format=torch.contiguous_format), choices.random() < 0.5
        second.view(-1)[choices.randrange(second.numel())] = same
        yield first, second, same


class EqualityTest(unittest.TestCase):
    def test_one_changed_element_is_seen_in_any_layout(self):
        firsts, seconds, expected = map(list, zip(*pairs(0), strict=True))
        self.assertEqual(list(map(equal_on_cpu, firsts, seconds)), expected)
        for size in (40, 2**25):
            with mock.patch("goldens.numerics.equality._STACK_BYTES", size):
                self.assertEqual(equal_pairs(list(zip(firsts, seconds, strict=True))), expected)
