"""The package's layering, read from its source."""

import ast
import graphlib
import unittest
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "goldens"
SUBJECTS = ("goldens.models", "goldens.pipelines", "goldens.export")


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def names_used(file):
    """Every dotted name that a file imports, at any depth, or reaches through `torch`."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)
        elif isinstance(node, ast.Attribute) and (name := ast.unparse(node)).replace(".", "_").isidentifier():
            yield from [name] if name.startswith("torch.") else []


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


class ArchitectureTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.uses = {module_name(file): set(names_used(file)) for file in PACKAGE.rglob("*.py")}

    def users(self, matches):
        return {module for module, names in self.uses.items() if any(map(matches, names))}

    def test_there_are_no_import_cycles(self):
        graph = {
            module: {name if name in self.uses else name.rpartition(".")[0] for name in names} & self.uses.keys()
            for module, names in self.uses.items()
        }
        order = list(graphlib.TopologicalSorter(graph).static_order())
        self.assertLess(order.index("goldens.case"), order.index("goldens.checking"))

    def test_the_library_never_imports_the_built_in_subjects(self):
        users = self.users(lambda name: within(name, *SUBJECTS))
        self.assertEqual({module for module in users if not within(module, *SUBJECTS)}, set())

    def test_data_flows_one_way(self):
        for stage, later in (("capture", ("judge", "store", "report")), ("judge", ("store", "report"))):
            users = self.users(lambda name, later=later: within(name, *(f"goldens.{part}" for part in later)))
            self.assertEqual({module for module in users if within(module, f"goldens.{stage}")}, set())

    def test_only_the_writer_imports_h5py(self):
        self.assertEqual(self.users(lambda name: within(name, "h5py")), {"goldens.store.writer"})

    def test_private_torch_names_live_in_one_file(self):
        def private(name):
            # Operators such as aten._softmax are what exported graphs are made of.
            hidden = any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
            return hidden and within(name, "torch") and not within(name, "torch.ops")

        self.assertEqual(self.users(private), {"goldens.torch_private"})

    def test_discovery_finds_no_tests_in_the_package(self):
        self.assertEqual(list(PACKAGE.rglob("test*.py")), [])
