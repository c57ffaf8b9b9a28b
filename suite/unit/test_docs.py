"""The docs say what must keep working: their examples run, and what they mention exists.

The Python examples of a page are joined into one test file, which is recorded and then checked. An example under
`<!-- not run: REASON -->` only has its names looked up.
"""

import argparse
import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import unittest
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import goldens
from goldens.__main__ import COMMANDS
from goldens.harness.cases.options import OPTIONS
from goldens.judge.checked import FAILED, Checked
from goldens.report.data import as_json
from suite.unit.support.folders import WIDE, FolderTest, small_case, small_net

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
}
MANUAL = {name: text for name, text in PAGES.items() if re.fullmatch(r"README.md|docs/(?!architecture).*", name)}
README = PAGES["README.md"]
FOREIGN = {
    "pass_env",
    "torchrun",
    "device_map",
    "uint8_t",
    "Int8Array",
    "Int32Array",
    "RangeError",
    "SyncBatchNorm",
    "exp_avg",
    "BigInt64Array",
}
"""Other tools' names, which the package's code need not hold."""


def blocks(language, page=README):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def runnable(page):
    return blocks("python", re.sub(r"<!-- not run: .+ -->\n```python", "```", page))


def prose(page):
    return re.sub(r"```.*?```", "", page, flags=re.DOTALL)


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def commands(page):
    """What a page gives as a command or as a part of one, without comments."""
    lines = [line.partition("#")[0] for block in blocks("sh", page) for line in block.splitlines()]
    return [*spans(page), *(part.strip() for line in lines for part in re.split(r"&&|\|\|", line))]


@functools.cache
def public_names():
    folders = [f"goldens.{found.name}" for found in pkgutil.iter_modules(goldens.__path__) if found.ispkg]
    packages = map(importlib.import_module, ["goldens", *folders])
    return {name: getattr(package, name) for package in packages for name in getattr(package, "__all__", ())}


def keywords_of(value):
    if isinstance(value, type) and issubclass(value, goldens.GoldenCase):
        return {*OPTIONS, *inspect.signature(value.__init_subclass__).parameters}
    with contextlib.suppress(TypeError, ValueError):  # An exception class has no signature.
        return set(inspect.signature(value).parameters)
    return set()


@functools.cache
def flags():
    """Each command's flags, and under "pytest" the plugin's."""
    plugin = mock.Mock()
    importlib.import_module("pytest_goldens").pytest_addoption(plugin)
    found = {"pytest": {call.args[0] for call in plugin.getgroup().addoption.call_args_list}}
    for command, (module, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(module).add_arguments(parser)
        found[command] = set(parser._option_string_actions)
    return found


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@functools.cache
def words_of_the_code():
    """The package's names and the words of its strings. Comments and docstrings keep no name alive."""
    words = set()
    for file in (ROOT / "goldens").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if not (isinstance(node, ast.Constant) and node in docstrings):
                texts = [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
                words.update(re.findall(r"\w+", " ".join(texts)))
    return words


def fields_of(value):
    if isinstance(value, dict):
        return set(value).union(*map(fields_of, value.values()))
    return set().union(*map(fields_of, value)) if isinstance(value, list) else set()


def without_figures(text):
    # Tolerances, and so the order of the rows, depend on the machine that measured them.
    return sorted(re.sub(r"\d\.\de-\d\d", "#", line).split() for line in text.strip().splitlines())


class Examples(FolderTest):
    def shell(self, command):
        words = command.partition("#")[0].split()
        arguments = words[1:] if words[0] == "python" else ["-m", *words]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True
        )

    def test_the_first_case_records_passes_and_then_fails_as_shown(self):
        (source,), (_, commands), (shown,) = blocks("python"), blocks("sh"), blocks("text")
        self.assertLessEqual(len([line for line in source.splitlines() if line]), 12)
        (self.folder / "test_net.py").write_text(source)
        record, test = commands.splitlines()
        for command in (record, test):
            done = self.shell(command)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn("Ran 8 tests", done.stderr)

        before, after = re.search(r"Change `(.*?)` to `(.*?)`", README).groups()
        (self.folder / "test_net.py").write_text(source.replace(before, after))
        failed = self.shell(test)
        self.assertEqual(failed.returncode, 1)
        message = re.search(r"Net \[cpu fp64\].*?goldens record Net", failed.stderr, re.DOTALL)
        self.assertEqual(without_figures(message[0]), without_figures(shown))

    @unittest.skipUnless(importlib.util.find_spec("pytest"), "pytest is not installed")
    def test_every_page_records_and_passes(self):
        shutil.copytree(ROOT / "data" / "configs", self.folder / "data" / "configs")
        expected = []
        for name, page in MANUAL.items():
            if source := "\n\n".join(runnable(page)):
                stem = re.sub(r"\W", "_", name)
                (self.folder / stem).mkdir()
                (self.folder / stem / "pyproject.toml").touch()  # Each page is a project, with goldens of its own.
                (self.folder / stem / f"test_{stem}.py").write_text(source, encoding="utf-8")
                tests = re.findall(r"^def (test_\w+)|^class (\w+)\(.*(?:Case\b|same_as=)", source, re.MULTILINE)
                expected += [rf"{stem}\.py::{function or case}\b\S* PASSED" for function, case in tests]
        for command in ("pytest --goldens-record", "pytest --goldens-device=cpu"):
            with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", GOLDENS_REQUIRE=""):
                done = self.shell(f"{command} -v -p pytest_goldens")
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        for passed in expected:
            self.assertRegex(done.stdout, passed)

    def test_ci_runs_the_readmes_test_command(self):
        command = blocks("sh")[0].splitlines()[1].partition("#")[0].split("&&")[-1].strip()
        self.assertIn(f"\n{command}\n", (ROOT / ".ci" / "run").read_text())


class Mentions(FolderTest):
    def test_examples_use_names_and_keywords_that_exist(self):
        for name, page in MANUAL.items():
            for node in ast.walk(ast.parse("\n".join(blocks("python", page)), name)):
                with self.subTest(page=name, line=getattr(node, "lineno", None)):
                    if isinstance(node, ast.ImportFrom) and node.module.startswith("goldens"):
                        offered = importlib.import_module(node.module).__all__
                        self.assertLessEqual({alias.name for alias in node.names}, set(offered))
                    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "goldens":
                        self.assertIsNotNone(pkgutil.resolve_name(ast.unparse(node)))
                    elif isinstance(node, ast.Call | ast.ClassDef):
                        for used in [node.func] if isinstance(node, ast.Call) else node.bases:
                            if value := public_names().get(ast.unparse(used).removeprefix("goldens.")):
                                self.assertLessEqual({keyword.arg for keyword in node.keywords}, keywords_of(value))

    def test_names_and_options_in_the_text_exist(self):
        keywords = set().union(*map(keywords_of, public_names().values()))
        theirs = {*FOREIGN, *dir(torch), *dir(torch.Tensor), *dir(torch.nn.init), *dir(torch.nn.functional), "help"}
        for name, page in MANUAL.items():
            examples = " ".join(blocks(r"\w*", page))
            placeholders = re.findall(r"\b[A-Z]+\b", page)
            known = {*words_of_the_code(), *theirs, *placeholders, *re.findall(r"\w+", examples)}
            for span in spans(page):
                with self.subTest(page=name, span=span):
                    if dotted := re.match(r"goldens(\.\w+)+", span):
                        self.assertIsNotNone(pkgutil.resolve_name(dotted[0]))
                    elif option := re.match(r"([a-z_]+)=", span):
                        self.assertTrue(option[1] in keywords or f"{option[1]}=" in examples)
                    elif re.fullmatch(r"(suite|benchmarks|scripts)/\S*", span):
                        self.assertTrue((ROOT / span).exists())
                    elif word := re.fullmatch(r"(?:self\.lane\.|result\.)?([A-Za-z]\w+)(?:\((.*)\))?", span):
                        self.assertTrue(word[1] in known)
                        if value := public_names().get(word[1]):
                            self.assertLessEqual(set(re.findall(r"(\w+)=", word[2] or "")), keywords_of(value))

    def test_commands_and_flags_exist(self):
        programs = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "benchmarks").rglob("*.py"))
        anywhere = set().union(*flags().values())
        for name, page in MANUAL.items():
            for text in commands(page):
                with self.subTest(page=name, text=text):
                    if command := re.search(r"(?<![\w./-])(?:\S*bin/)?goldens ([a-z]+)", text):
                        self.assertIn(command[1], COMMANDS)
                        self.assertLessEqual(flags_in(text), flags()[command[1]])
                    elif name == "docs/figures.md":
                        self.assertLessEqual(flags_in(text), anywhere | flags_in(programs))
                    elif text.startswith(("--", "pytest")):
                        self.assertLessEqual(flags_in(text), anywhere)
                    for module in re.findall(r"(?:benchmarks|suite)(?:\.[a-z_]+)+", text):
                        path = ROOT / module.replace(".", "/")
                        self.assertTrue(path.is_dir() or path.with_suffix(".py").is_file())

    def test_every_public_name_option_command_and_flag_is_documented(self):
        text = " ".join(part for page in MANUAL.values() for part in [*commands(page), *blocks("python", page)])
        wanted = {*public_names(), *OPTIONS, *COMMANDS}.union(*flags().values())
        self.assertEqual(wanted - set(re.findall(r"[\w-]+", text)), set())

    def test_the_json_has_the_fields_of_its_table(self):
        goldens.record(small_case(), self.path, [*WIDE, torch.float16])

        def lossy():
            net = small_net()
            net[0].register_forward_hook(lambda module, args, y: y * 1.02 if y.dtype == torch.float16 else y)
            return net

        wrong = small_case(lambda: small_net(eps=1e-3))
        results = [
            goldens.check(wrong, self.path),
            goldens.check(replace(wrong, model=lossy), self.path, dtype=torch.half),
        ]
        data = json.loads(as_json([Checked("Small", "cpu", FAILED, str(result), result) for result in results]))
        table = PAGES["docs/failures.md"].partition("## JSON")[2].partition("| --- |")[2].partition("\n\n")[0]
        self.assertEqual(fields_of(data), set(spans(table)))


class Links(unittest.TestCase):
    def test_every_link_between_pages_leads_somewhere(self):
        for name, page in PAGES.items():
            for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)?(?:#([\w-]+))?\)", prose(page)):
                with self.subTest(page=name, target=target, anchor=anchor):
                    text = ((ROOT / name).parent / target).read_text(encoding="utf-8") if target else page
                    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
                    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                    self.assertIn(anchor, ["", *slugs])

    def test_the_readme_lists_every_page(self):
        self.assertEqual([name for name in PAGES if name != "README.md" and f"({name})" not in README], [])

    def test_the_pages_that_the_source_names_exist(self):
        for file in (ROOT / "goldens").rglob("*.py"):
            with self.subTest(file=str(file)):
                self.assertLessEqual(set(re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))), set(PAGES))
