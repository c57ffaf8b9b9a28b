"""The tests that need real worker processes. Each start costs seconds, so each test covers much."""

import json
import os
import signal
import subprocess
import time
import unittest

from goldens.store.files import load
from suite.unit.support.projects import ProjectTest, case_source

# Holds a case until another process has reached it too.
MEET = """
def meet():
    Path(f"{os.getpid()}.here").touch()
    deadline = time.monotonic() + 120
    while len(list(Path().glob("*.here"))) < 2:
        assert time.monotonic() < deadline, "nobody came"
        time.sleep(0.01)
"""
HANG = """
def setUp(self):
    if self.id().endswith("fp32"):
        Path("hanging").touch()
        time.sleep(300)
"""


def running(pid):
    state = subprocess.run(
        ["sh", "-c", f"cat /proc/{pid}/stat || ps -o stat= -p {pid}"], capture_output=True, text=True
    )
    return bool(state.stdout.strip()) and not state.stdout.rpartition(")")[2].strip().startswith("Z")


@unittest.skipUnless(os.name == "posix", "uses POSIX signals")
class Processes(ProjectTest):
    def setUp(self):
        super().setUp()
        # A shell's background job ignores SIGINT, and children would inherit that.
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def test_crashes_are_reported_and_stdout_holds_only_json(self):
        self.write(case_source("Crash"), case_source())
        self.goldens("record")
        crash = """
        def setUp(self):
            if self.id().endswith("fp32"):
                import resource
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.kill(os.getpid(), signal.SIGSEGV)
        """
        self.write("print('noise'); os.write(1, b'noise')", case_source("Crash", crash), case_source())
        self.write("os._exit(0)", file="test_exits.py")
        process = self.start("check", "--json")
        out, err = process.communicate()
        self.assertEqual(process.returncode, 2, err)
        self.assertIn("Crash: its process was killed by SIGSEGV in cpu fp32", str(json.loads(out)))
        self.assertIn("test_exits.py failed to import: its process exited with status 0", err)
        self.assertIn("3 passed, 1 could not run; 1 problem", err)

    def test_a_killed_recorder_leaves_the_old_golden_whole(self):
        self.write(case_source())
        self.goldens("record")
        before = self.golden().read_bytes()
        body = "scale = 2.0\ndef setUp(self): os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)"
        self.write(case_source(body=body))
        self.assertIn("Net: its process was killed by SIGKILL", self.goldens("record", status=2, processes=True).out)
        self.assertEqual(self.golden().read_bytes(), before)

    def test_a_worker_whose_gpu_is_lost_is_replaced(self):
        body = """
        def tearDown(self):
            torch.cuda.is_initialized = lambda: True
            torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("device-side assert triggered"))
        """
        self.write(
            case_source("First", body), case_source(body="def setUp(self): assert not torch.cuda.is_initialized()")
        )
        self.assertIn("2 cases: 2 new", self.goldens("record", processes=True).out)

    def test_two_recorders_at_once(self):
        body = """
        def setUp(self):
            sync = os.fsync
            os.fsync = lambda file: (meet(), sync(file))
        """
        self.write(MEET, case_source(body=body))
        for process in [self.start("record"), self.start("record")]:
            output = process.communicate()
            self.assertEqual(process.returncode, 0, output)
        self.assertEqual([load(file).name for file in self.golden().parent.iterdir()], ["Net"])

    def test_jobs_share_the_threads_but_timing_runs_alone(self):
        names = "variants=dict.fromkeys('ab'), **QUICK"
        timed = "timing={'cpu fp32': 1000}, gradients='none', **QUICK"
        self.write(case_source(options=names), case_source("Timed", "reference = Parts.model", timed))
        self.goldens("record")
        watched = """
        torch.set_num_threads(2)
        class Watched:
            def setUp(self):
                import multiprocessing
                assert not multiprocessing.current_process().daemon
                meet()
                self.log()
            def tearDown(self):
                self.log()
            def log(self):
                with open("log", "a") as file:
                    print(self.id().endswith("time"), torch.get_num_threads(), os.getpid(), file=file)
        Parts = type("Parts", (Watched, Parts), {})
        """
        self.write(MEET, watched, case_source("Timed", "reference = Parts.model", timed), case_source(options=names))
        self.assertIn("3 cases: 7 passed", self.goldens("check", "--jobs", "2", processes=True).out)
        rows = [line.split() for line in (self.folder / "log").read_text().splitlines()]
        self.assertEqual([row[:2] for row in rows], [["False", "1"]] * 12 + [["True", "2"]] * 2)
        self.assertEqual(len({row[2] for row in rows}), 2)

    def test_an_interrupt_leaves_no_worker_or_child(self):
        body = """
        def setUp(self):
            import subprocess
            child = subprocess.Popen(["sleep", "300"])
            Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
            os.rename("pids.tmp", "pids")
            try:
                time.sleep(300)
            except KeyboardInterrupt:  # As some libraries do while they are imported.
                pass
        """
        self.write(case_source(body=body))
        process = self.start("record")
        self.wait_until((self.folder / "pids").exists)
        pids = (self.folder / "pids").read_text().split()
        self.assertTrue(all(map(running, pids)))
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
        self.assertEqual((process.returncode, err), (130, "goldens: interrupted\n"))
        self.wait_until(lambda: not any(map(running, pids)))
        self.assertFalse(self.golden().exists())

    def test_an_interrupt_during_the_imports_cannot_be_swallowed(self):
        swallow = """
        import os, signal, time
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(300)
        except BaseException:
            pass
        """
        self.write(swallow, file="torch.py", header="")
        (self.folder / "old.json").write_text("green")
        process = self.start("check", "--json", "old.json")
        self.assertEqual((*process.communicate(timeout=120), process.returncode), ("", "goldens: interrupted\n", 130))
        self.assertFalse((self.folder / "old.json").exists())

    def test_sigterm_names_the_running_case_and_keeps_the_results_so_far(self):
        self.write(case_source("A"), case_source("B"), case_source("C"))
        self.goldens("record")
        self.write(case_source("A"), case_source("B", HANG), case_source("C"))
        process = self.start("check", "--json", "report.json")
        self.wait_until((self.folder / "hanging").exists)
        process.terminate()
        out, err = process.communicate(timeout=120)
        self.assertEqual(process.returncode, 143, err)
        self.assertIn("B: its process was stopped by SIGTERM in cpu fp32", out)
        self.assertIn("C: not run", out)
        self.assertRegex(err, r'test_scratch.py", line \d+ in setUp')
        statuses = [check["status"] for check in json.loads((self.folder / "report.json").read_text())["checks"]]
        self.assertEqual(statuses, ["passed"] * 3 + ["error"] * 3)

    def test_sigterm_names_the_file_that_was_being_imported(self):
        self.write("Path('hanging').touch(); time.sleep(300)")
        process = self.start("record")
        self.wait_until((self.folder / "hanging").exists)
        process.terminate()
        self.assertIn("it was importing test_scratch.py", process.communicate(timeout=120)[1])

    def test_a_timeout_ends_one_case_and_the_rest_go_on(self):
        skip = "def setUp(self): self.skipTest('reached')"
        self.write(case_source("A", "def setUp(self): time.sleep(300)"), case_source("B", skip))
        process = self.start("record", "--timeout", "1.5")
        out, _ = process.communicate(timeout=200)
        self.assertIn("A: its process ran past --timeout 1.5", out)
        self.assertIn("of B: reached", out)
        self.assertEqual(process.returncode, 2)
