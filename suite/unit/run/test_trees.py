import collections
import dataclasses
import types
import unittest

import torch

from goldens.run.trees import flatten, map_tensors

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class Trees(unittest.TestCase):
    def test_the_names_that_goldens_store(self):
        one = torch.ones(1)
        cache = types.SimpleNamespace(layers=[one], length=3, _scratch=one)
        tree = {"a": {"b": one}, "a.b": one, "0": one, 0: Pair(one, [one]), "record": Record(one), "cache": cache}
        names = ["a.b", "'a.b'", "'0'", "0.left", "0.right.0", "record.value", "cache.layers.0"]
        self.assertEqual(list(flatten(tree, private=False)[0]), names)
        names.append("cache._scratch")
        self.assertEqual(list(flatten(tree)[0]), names)
        self.assertEqual(list(flatten(one)[0]), [""])
        converted = map_tensors(lambda name, _: torch.tensor(names.index(name)), tree)
        self.assertEqual([tensor.item() for tensor in flatten(converted)[0].values()], list(range(len(names))))
        self.assertIs(cache.layers[0], one)

    def test_a_container_that_holds_itself_is_visited_once(self):
        loop = [torch.ones(1)]
        loop.append(loop)
        self.assertEqual(list(flatten(loop)[0]), ["0"])
