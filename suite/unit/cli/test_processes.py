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


def running(pid):
    state = subprocess.run(
        ["sh", "-c", f"cat /proc/{pid}/stat || ps -o stat= -p {pid}"], capture_output=True, text=True
    )
    return bool(state.stdout.strip()) and not state.stdout.rpartition(")")[2].strip().startswith("Z")


@unittest.skipUnless(os.name == "posix", "uses POSIX signals")
class Processes(ProjectTest):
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
            time.sleep(300)
        """
        self.write(case_source(body=body))
        # A shell's background job ignores SIGINT, and children would inherit that.
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        process = self.start("record")
        self.wait_until((self.folder / "pids").exists)
        pids = (self.folder / "pids").read_text().split()
        self.assertTrue(all(map(running, pids)))
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
        self.assertEqual((process.returncode, err), (130, "goldens: interrupted\n"))
        self.wait_until(lambda: not any(map(running, pids)))
