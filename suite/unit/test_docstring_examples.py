"""The examples in the docstrings of the subpackages' public names run as shown."""

import doctest
import importlib
import os
import unittest
from pathlib import Path

import torch

import goldens

ROOT = Path(__file__).parents[2]
PACKAGES = ("goldens.distributed", "goldens.export", "goldens.models", "goldens.pipelines")


def public_names():
    for package in map(importlib.import_module, PACKAGES):
        yield from ((name, getattr(package, name)) for name in package.__all__)


class DocstringExamples(unittest.TestCase):
    def test_every_public_name_has_an_example_that_runs(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(ROOT)  # The examples read data/configs/.
        names = dict(public_names())
        scope = names | {"__name__": __name__, "goldens": goldens, "torch": torch, "nn": torch.nn}
        for name, value in names.items():
            with self.subTest(name):
                report = []
                examples = doctest.DocTestFinder().find(value, name, globs=scope)
                self.assertTrue(any(found.examples for found in examples if found.name == name))
                for found in examples:
                    doctest.DocTestRunner(verbose=False).run(found, out=report.append)
                self.assertEqual("".join(report), "")
