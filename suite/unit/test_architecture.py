"""The package's layering, read from its source."""

import ast
import graphlib
import re
import unittest
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "goldens"

CORE = ["base", "numerics", "spec", "tolerance", "judge", "store", "run"]
WAYS_IN = ["harness", "cli"]
FOLDERS = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}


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
        self.assertLess(order.index("goldens.spec.case"), order.index("goldens.verbs.check"))

    def imported_by(self, folder):
        names = (name for module, used in self.uses.items() if within(module, f"goldens.{folder}") for name in used)
        return {name.split(".")[1] for name in names if name.startswith("goldens.")} & FOLDERS - {folder}

    def test_the_core_imports_no_feature_and_only_the_core_before_it(self):
        for index, folder in enumerate(CORE):
            self.assertLessEqual(self.imported_by(folder), set(CORE[:index]), folder)

    def test_folders_have_no_cycles(self):
        order = graphlib.TopologicalSorter({folder: self.imported_by(folder) for folder in FOLDERS}).static_order()
        self.assertEqual(set(order), FOLDERS)

    def test_only_features_with_test_classes_of_their_own_import_a_way_in(self):
        users = {folder for folder in FOLDERS - set(WAYS_IN) if self.imported_by(folder) & set(WAYS_IN)}
        self.assertEqual(users, {"distributed", "pipelines"})

    def test_recording_and_checking_know_nothing_of_loops(self):
        for folder in ("recording", "checking", "diagnosis", "half", "report", "audit"):
            self.assertNotIn("loops", self.imported_by(folder), folder)

    def test_the_root_holds_only_the_two_entry_points(self):
        self.assertEqual({file.name for file in PACKAGE.glob("*.py")}, {"__init__.py", "__main__.py"})

    def test_the_architecture_page_names_every_folder(self):
        page = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
        self.assertEqual({folder for folder in FOLDERS if f"`{folder}/`" not in page}, set())

    def test_each_folder_of_unit_tests_is_one_of_the_package(self):
        self.assertLessEqual({file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")}, FOLDERS)

    def test_no_test_imports_a_script_or_a_benchmark(self):
        for file in Path(__file__).parents[1].rglob("*.py"):
            self.assertFalse([name for name in names_used(file) if within(name, "scripts", "benchmarks")], file)

    def test_one_file_hooks_a_model_for_a_run(self):
        hooking = {
            module_name(f) for f in PACKAGE.rglob("*.py") if "register_forward_" in f.read_text(encoding="utf-8")
        }
        # The second builds faulty models, whose hooks are the code under test.
        self.assertEqual(hooking, {"goldens.run.hooks.modules", "goldens.qualify.trials"})

    def test_a_type_of_the_core_shares_its_name_with_no_other(self):
        homes = defaultdict(list)
        for file in PACKAGE.rglob("*.py"):
            for name in re.findall(r"^(?:class )?([A-Z][a-z]\w*)(?: =|[(:])", file.read_text(encoding="utf-8"), re.M):
                homes[name].append(file.relative_to(PACKAGE).parts[0])
        self.assertEqual(homes["Runner"], ["run"])
        self.assertEqual([name for name, own in homes.items() if len(own) > 1 and set(own) & set(CORE)], [])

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
