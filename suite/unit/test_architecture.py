"""The package's layering, read from its source."""

import ast
import graphlib
import unittest
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "goldens"

FOUNDATION = {"base", "spec", "numerics"}
WORKFLOWS = {*FOUNDATION, "capture", "judge", "store", "report", "timing"}
HARNESS = {*WORKFLOWS, "workflows"}
MAY_IMPORT = {
    "base": set(),
    "numerics": {"base"},
    "spec": {"base"},
    "export": {"base"},
    "models": {"base"},
    "capture": FOUNDATION,
    "judge": FOUNDATION,
    "store": {*FOUNDATION, "judge"},
    "report": {*FOUNDATION, "judge"},
    "timing": {"base", "spec", "capture", "judge"},
    "workflows": WORKFLOWS,
    "kernels": HARNESS,
    "harness": HARNESS,
    "distributed": {*HARNESS, "harness"},
    "pipelines": {*HARNESS, "harness"},
    "cli": {*HARNESS, "harness", "distributed", "pipelines", "export", "models"},
}
"""The table in docs/architecture.md."""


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
        self.assertLess(order.index("goldens.spec.case"), order.index("goldens.checking.lane"))

    def test_each_folder_imports_only_what_the_table_allows(self):
        for folder, allowed in MAY_IMPORT.items():
            ours = [f"goldens.{part}" for part in (folder, *allowed)]
            users = self.users(lambda name, ours=ours: within(name, "goldens") and not within(name, *ours))
            self.assertEqual({module for module in users if within(module, f"goldens.{folder}")}, set())

    def test_the_root_holds_only_the_two_entry_points_and_the_tables_folders(self):
        self.assertEqual({file.name for file in PACKAGE.glob("*.py")}, {"__init__.py", "__main__.py"})
        self.assertEqual({file.parent.name for file in PACKAGE.glob("*/__init__.py")}, set(MAY_IMPORT))

    def test_the_unit_tests_have_the_same_folders(self):
        folders = {file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")}
        self.assertEqual(folders, set(MAY_IMPORT))

    def test_only_the_writer_imports_h5py(self):
        self.assertEqual(self.users(lambda name: within(name, "h5py")), {"goldens.store.writer"})

    def test_private_torch_names_live_in_one_file(self):
        def private(name):
            # Operators such as aten._softmax are what exported graphs are made of.
            hidden = any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
            return hidden and within(name, "torch") and not within(name, "torch.ops")

        self.assertEqual(self.users(private), {"goldens.base.torch_private"})

    def test_discovery_finds_no_tests_in_the_package(self):
        self.assertEqual(list(PACKAGE.rglob("test*.py")), [])
