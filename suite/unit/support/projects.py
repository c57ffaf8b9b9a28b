"""Scratch projects for the tests of the commands."""

import contextlib
import importlib.util
import io
import os
import pickle
import re
import shlex
import subprocess
import sys
import textwrap
import unittest
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import goldens
from goldens.__main__ import main
from goldens.cli.workers import catalogue, worker
from goldens.store.paths import file_stem
from suite.unit.support.folders import FolderTest

REPOSITORY = Path(goldens.__file__).resolve().parents[1]
HEADER = """\
import os, signal, sys, time, unittest
from pathlib import Path
from unittest import mock
import torch
import goldens

class Parts:
    scale = 1.0
    def model(self):
        net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh())
        net[0].register_forward_hook(lambda module, args, output: output * self.scale)
        return net
    def inputs(self):
        return torch.randn(4, 8)

Case = goldens.GoldenCase
QUICK = dict(dtypes=[torch.float64, torch.float32], devices=["cpu"])
"""

needs_pytest = unittest.skipUnless(importlib.util.find_spec("pytest"), "needs: pip install pytest")


def case_source(name="Net", body="pass", options="**QUICK"):
    return f"class {name}(Parts, Case, {options}):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


@dataclass
class Done:
    status: int
    out: str
    err: str


class InlineWorker:
    """Spares a test the seconds that a process takes to import torch."""

    cancelled = False

    def call(self, function, *arguments, on_event=lambda event: None, timeout=None):
        def copied(value):
            return pickle.loads(pickle.dumps(value))

        channel = mock.Mock(send=lambda message: on_event(copied(message[1])))
        with contextlib.redirect_stdout(sys.stderr), mock.patch.object(worker, "_channel", channel, create=True):
            return copied(function(*copied(arguments)))

    def ask_to_stop(self):
        pass

    def close(self):
        pass


class ProjectTest(FolderTest):
    """Runs in an empty project, `self.folder`, out of reach of the user's git and pytest settings."""

    def setUp(self):
        super().setUp()
        (self.folder / "pyproject.toml").touch()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTEST_"))}
        environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        environment |= {"GIT_CEILING_DIRECTORIES": str(self.folder.parent)}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", "GOLDENS_REQUIRE": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        patch = mock.patch.dict(os.environ, environment, clear=True)
        patch.start()
        self.addCleanup(patch.stop)
        # A relative entry would lead elsewhere in the project.
        path = mock.patch.object(sys, "path", list(map(os.path.abspath, sys.path)))
        path.start()
        self.addCleanup(path.stop)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        done = subprocess.run(["git", *identity, *arguments], capture_output=True, encoding="utf-8")
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def commit(self):
        self.git("init", "-q")
        self.git("add", ".")
        self.git("commit", "-qm", "Record goldens")

    def write(self, *sources, file="test_scratch.py", header=HEADER):
        path = self.folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([header, *map(textwrap.dedent, sources)]), encoding="utf-8")
        return path

    def golden(self, name="Net", under="."):
        return self.folder / under / "data" / "goldens" / f"{file_stem(name)}.h5"

    @contextlib.contextmanager
    def inside(self, cwd="."):
        """Work in the project, and forget its modules afterwards."""
        before = os.getcwd()
        os.chdir(self.folder / cwd)
        importlib.invalidate_caches()
        try:
            with mock.patch.object(sys, "path", list(sys.path)), mock.patch.object(sys, "dont_write_bytecode", True):
                yield
        finally:
            os.chdir(before)
            catalogue._projects.clear()
            for name, module in list(sys.modules.items()):
                variables = getattr(module, "__dict__", {})
                if str(self.folder) in f"{variables.get('__file__')} {variables.get('__path__')}":
                    del sys.modules[name]

    def goldens(self, *arguments, status=0, cwd=".", processes=False):
        out, err = io.StringIO(), io.StringIO()
        workers = contextlib.nullcontext() if processes else mock.patch("goldens.cli.workers.pool.Worker", InlineWorker)
        with self.inside(cwd), workers, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main(arguments)
            except SystemExit as stop:
                code = stop.code
        done = Done(code, out.getvalue(), err.getvalue())
        self.assertEqual(done.status, status, done.out + done.err)
        return done

    def follow(self, text, status=0):
        """Run the last command that `text` advises, and return its output."""
        command = shlex.split(re.findall(r"(?:goldens record|pytest --goldens-record)\b.*", text)[-1])
        return getattr(self, command[0])(*command[1:], status=status).out

    def pytest(self, *arguments, status=0, cwd="."):
        """pytest with our plugin and no other, in this process."""
        import pytest

        import pytest_goldens

        out = io.StringIO()
        with (
            self.inside(cwd),
            mock.patch.object(sys, "argv", ["pytest"]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(out),
        ):
            code = pytest.main(["-s", "-pno:faulthandler", "-pno:cacheprovider", *arguments], plugins=[pytest_goldens])
        self.assertEqual(code, status, out.getvalue())
        return Done(code, out.getvalue(), "")

    def unittest(self, *arguments, status=0):
        """`python -m unittest`, in this process. What it leaves to print at exit is printed too."""
        out = io.StringIO()
        with self.inside(), contextlib.redirect_stderr(out), mock.patch("atexit.register") as at_exit:
            sys.path.insert(0, str(self.folder))
            program = unittest.main(None, argv=["unittest", *arguments], testLoader=unittest.TestLoader(), exit=False)
        for call in at_exit.call_args_list:
            if call.args[0] is print:
                print(*call.args[1:], **call.kwargs)
        self.assertEqual(int(not program.result.wasSuccessful()), status, out.getvalue())
        return Done(status, out.getvalue(), "")

    def start(self, *arguments, module="goldens"):
        """The real command, in a process of its own."""
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process
