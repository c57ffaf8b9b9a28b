import os
import textwrap
from dataclasses import replace

import torch

import goldens
from suite.unit.support.folders import small_case
from suite.unit.support.projects import ProjectTest, case_source


class Pruning(ProjectTest):
    def setUp(self):
        super().setUp()
        self.write(case_source(), "@unittest.skip('off')\n" + case_source("Skipped"))
        self.store = self.golden().parent
        self.store.mkdir(parents=True)
        self.stale, self.fresh = self.store / ".goldens-old.tmp", self.store / ".goldens-new.tmp"
        self.kept = {self.golden(), self.golden("Skipped"), self.fresh, self.store / "README.md"}
        self.all = self.kept | {self.golden("Gone"), self.stale}
        for file in self.all:
            file.touch()
        os.utime(self.stale, (0, 0))

    def test_it_lists_and_deletes_only_when_told(self):
        listed = self.goldens("prune").out.splitlines()[:-1]
        self.assertEqual({self.folder / line for line in listed}, self.all - self.kept)
        self.assertEqual(set(self.store.iterdir()), self.all)
        self.goldens("prune", "--delete")
        self.assertEqual(set(self.store.iterdir()), self.kept)
        self.assertIn("Every golden belongs", self.goldens("prune").out)

    def test_a_golden_whose_file_name_was_chosen_is_kept(self):
        for name in ("layer.h5", "Gone.h5", "Gone-12345678.h5"):
            goldens.record(small_case(), self.store / name, [torch.float32])
            self.assertIn(f"{name}: its name was not made by a test", self.goldens("prune", "--delete").out)
            self.assertTrue((self.store / name).exists())

    def test_a_removed_cases_golden_is_kept_while_other_code_may_read_it(self):
        gone = self.golden("Gone")
        readers = {
            "tools/verify.py": f"PATH = 'data/goldens/{gone.name}'",
            "paths.yaml": f"golden: {gone.stem}",
            "by_pattern.py": "import goldens\ndef run(case, root): goldens.check(case, *root.glob('Gone-*.h5'))",
            "by_name.py": "from goldens import Case, check\ndef run(find): check(Case('Gone'), find('Gone'))",
            "cases.py": "import goldens\nclass Gone(goldens.GoldenCase): pass",
            "named.py": "import goldens\nclass Other(goldens.GoldenCase, name='Gone'): pass",
        }
        for file, source in readers.items():
            reader = self.write(source, file=file, header="")
            self.assertIn(f"{reader.name} may use it", self.goldens("prune", "--delete").out)
            self.assertTrue(gone.exists(), file)
            reader.unlink()
        self.write("import torch\nclass Gone(torch.nn.Module): pass", file="model.py", header="")
        self.goldens("prune", "--delete")
        self.assertFalse(gone.exists())

    def test_a_case_that_another_machine_may_have_is_kept(self):
        sources = {
            "Gone": "if os.cpu_count() > 999:\n" + textwrap.indent(case_source("Gone"), "    "),
            "Sized[2]": case_source("Sized", options="variants=list(range(1 + torch.cuda.is_available())), **QUICK"),
        }
        for name, source in sources.items():
            self.write(source, file="test_other.py")
            goldens.record(replace(small_case(), name=name), self.golden(name), [torch.float32], force=True)
            self.assertIn("test_other.py may use it", self.goldens("prune", "--delete").out)
            self.assertTrue(self.golden(name).exists())
        self.write(case_source("Sized", options="variants=[0, 1], **QUICK"), file="test_other.py")
        self.goldens("prune", "--delete")
        self.assertFalse(self.golden("Sized[2]").exists())

    def test_a_removed_variants_golden_is_deleted(self):
        file = self.golden("Net[wide]")
        goldens.record(replace(small_case(), name="Net[wide]"), file, [torch.float32])
        self.goldens("prune", "--delete")
        self.assertFalse(file.exists())

    def test_nothing_is_deleted_while_a_case_may_be_unknown(self):
        for source in ("import absent_module", "raise unittest.SkipTest('no GPU')", "sys.exit(0)"):
            self.write(source, file="test_other.py")
            self.assertIn("test_other.py", self.goldens("prune", "--delete", status=2).err)
            self.assertEqual(set(self.store.iterdir()), self.all)

    def test_nothing_is_deleted_when_no_case_is_found(self):
        self.write("")
        self.assertIn("No GoldenCase", self.goldens("prune", "--delete", status=2).err)
        self.assertEqual(set(self.store.iterdir()), self.all)

    def test_the_target_of_an_owned_link_is_kept(self):
        self.golden().unlink()
        self.golden().symlink_to(self.golden("Gone"))
        self.goldens("prune", "--delete")
        self.assertTrue(self.golden().exists())

    def test_a_nested_projects_goldens_are_left_alone(self):
        self.write("", file="inner/setup.py", header="")
        self.write(case_source("Inner"), file="inner/inner_cases.py")
        self.write("sys.path.append('inner')\nfrom inner_cases import Inner", file="test_other.py")
        theirs = self.golden("Theirs", under="inner")
        theirs.parent.mkdir(parents=True)
        theirs.touch()
        self.goldens("prune", "--delete")
        self.assertTrue(theirs.exists())
