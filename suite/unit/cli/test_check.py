import io
import json
import os
import random
from unittest import mock

from goldens.cli.arguments import Shard
from goldens.cli.workers.catalogue import Source
from goldens.cli.workers.pool import Job, Pool
from goldens.timing.ratio import TimeRatio
from suite.unit.support.projects import InlineWorker, ProjectTest, case_source

ABSENT = "dtypes=[torch.float32], devices=['cpu', 'cuda:99']"


class Checking(ProjectTest):
    def recorded(self, *sources):
        self.write(*sources)
        self.goldens("record")

    def test_a_missing_golden_is_said_once_and_nothing_is_written(self):
        self.write(case_source(options=""))
        out = self.goldens("check", status=2).out
        self.assertEqual(out.count("goldens record Net"), 1)
        self.assertIn("0 passed, 8 could not run", out)
        self.assertFalse((self.folder / "data").exists())

    def test_one_cause_is_printed_once(self):
        self.recorded(case_source())
        self.write(case_source(body="scale = 1.5"))
        out = self.goldens("check", status=1).out
        self.assertEqual(out.count("the math changed"), 1)
        self.assertIn("The same in cpu fp32", out)

    def test_a_model_that_raises_in_every_lane_is_printed_once(self):
        self.recorded(case_source())
        self.write(case_source(body="scale = None"))
        self.assertEqual(self.goldens("check", status=2).out.count("TypeError"), 1)

    def test_skips_are_grouped_and_can_be_forbidden(self):
        self.recorded(case_source("A", options=ABSENT), case_source("B", options=ABSENT))
        out = self.goldens("check").out
        self.assertEqual(out.count("no cuda:99 device"), 1)
        self.assertIn("skipped 2 tests of A, B", out)
        with mock.patch.dict(os.environ, GOLDENS_REQUIRE="cuda"):
            self.assertEqual(self.goldens("check", "A", status=2).out.count("GOLDENS_REQUIRE names cuda"), 1)

    def test_lane_filters(self):
        self.recorded(case_source(), case_source("Other", options=ABSENT))
        self.assertIn("1 case: 1 passed", self.goldens("check", "--dtype", "float64").out)
        self.assertIn("2 cases: 3 passed\n", self.goldens("check", "--device", "cpu").out)
        self.assertIn("1 case: 0 passed, 1 skipped", self.goldens("check", "--device", "cuda").out)
        self.assertIn("No lane matches", self.goldens("check", "--dtype", "bf16", status=2).err)

    def test_a_broken_file_exits_2_and_the_rest_run(self):
        self.recorded(case_source())
        self.write("def", file="test_broken.py")
        done = self.goldens("check", "--json", status=2)
        self.assertIn("2 passed; 1 problem", done.err)
        self.assertIn("test_broken.py failed to import", json.dumps(json.loads(done.out)))

    def test_reports_are_written(self):
        self.recorded(case_source(options="name='<script>x', **QUICK"))
        self.assertIn("2 passed", self.goldens("check", "--json", "out/r.json", "--html", "out/r.html").out)
        self.assertIn("<script>x", str(json.loads((self.folder / "out/r.json").read_text())))
        self.assertIn("&lt;script&gt;x", (self.folder / "out/r.html").read_text(encoding="utf-8"))

    def test_a_case_is_never_taken_for_a_report(self):
        self.write(case_source(options="variants={'json': 1}, **QUICK"))
        before = set(self.folder.iterdir())
        self.assertIn("name it first", self.goldens("check", "--json", "Net", status=2).err)
        for flag in ("--json", "--html"):
            self.assertIn("is a case", self.goldens("check", flag, "Net.json", status=2).err)
        self.assertIn("is a case", self.goldens("check", "--html", "Net", status=2).err)
        self.assertEqual(set(self.folder.iterdir()), before)

    def test_bad_arguments(self):
        for flag, value in [
            ("--jobs", "0"),
            ("--shard", "0/2"),
            ("--shard", "3/2"),
            ("--shard", "1"),
            ("--dtype", "x"),
            ("--timeout", "0"),
            ("--timeout", "nan"),
        ]:
            self.assertIn(f"{value!r} is not", self.goldens("check", flag, value, status=2).err)
        self.assertIn("is not a device", self.goldens("check", "--device", "gpu", status=2).err)

    def test_timing_is_stored_shown_and_gated(self):
        self.write(case_source(body="reference = Parts.model", options="timing={'cpu fp32': None}, **QUICK"))
        with mock.patch("goldens.timing.cases.measure_ratio", return_value=TimeRatio(1.0, 0.99, 1.01, 12)):
            self.goldens("record")
            self.assertIn("no ratio is stored", self.goldens("check").out)
            self.goldens("record", "--timings")
            self.assertIn("Net [cpu fp32 forward]: ok: 1.00x", self.goldens("check").out)
        with mock.patch("goldens.timing.cases.measure_ratio", return_value=TimeRatio(2.0, 1.9, 2.1, 12)):
            self.assertIn("slower: 2.00x", self.goldens("check", status=1).out)

    def test_shards_split_the_cases(self):
        self.write(case_source(options="variants=dict.fromkeys('abcde'), **QUICK"))
        outs = [self.goldens("record", "--shard", f"{number}/2").out for number in (1, 2)]
        self.assertEqual([sum(f"Net.{name}: new" in out for out in outs) for name in "abcde"], [1] * 5)
        self.assertIn(outs[0].splitlines()[-1].split(":")[0], self.goldens("check", "--shard", "1/2").out)

    def test_every_name_is_in_one_shard_for_good(self):
        generator = random.Random(0)
        for _ in range(200):
            name, count = str(generator.random()), generator.randint(1, 9)
            self.assertEqual(sum(Shard(number, count).holds(name) for number in range(1, count + 1)), 1)
        self.assertTrue(Shard(1, 1000).holds("Net"))

    def test_the_bar_shows_only_on_a_terminal(self):
        for terminal in (True, False):
            stderr = io.StringIO()
            stderr.isatty = lambda terminal=terminal: terminal
            with (
                mock.patch("sys.stderr", stderr),
                mock.patch("goldens.cli.workers.pool.Worker", InlineWorker),
                Pool() as pool,
            ):
                pool.run(Source(self.folder), [Job("Net", print, None)])
            self.assertEqual("0/1" in stderr.getvalue(), terminal)


class Fixtures(ProjectTest):
    def test_they_run_in_order_around_the_model(self):
        self.write(
            """
            def log(word):
                with open("log", "a") as file:
                    print(word, file=file)
            def setUpModule(): log("module")
            def tearDownModule(): log("/module")

            @mock.patch.dict(os.environ, WIDTH="16")
            class Net(Parts, Case, **QUICK):
                @classmethod
                def setUpClass(cls): log("class")
                @classmethod
                def tearDownClass(cls): log("/class")
                def setUp(self):
                    self.width = 8
                    log("test")
                def tearDown(self): log("/test")
                def model(self): return torch.nn.Linear(self.width, int(os.environ["WIDTH"]))
            """
        )
        for command, tests in (("record", 1), ("check", 2)):
            self.goldens(command)
            words = (self.folder / "log").read_text().split()
            self.assertEqual(words, ["module", "class", *["test", "/test"] * tests, "/class", "/module"])
            (self.folder / "log").unlink()

    def test_a_patch_on_the_class_is_in_force_while_recording(self):
        self.write("@mock.patch.object(Parts, 'scale', 2.0)\n" + case_source())
        self.goldens("record")
        self.write(case_source(body="scale = 2.0"))
        self.goldens("check")

    def test_skips_are_honoured(self):
        self.write(
            "@unittest.skip('decorated')\n" + case_source("A"),
            case_source("B", "def setUp(self): self.skipTest('in setUp')"),
            case_source("C", "@classmethod\ndef setUpClass(cls): raise unittest.SkipTest('in setUpClass')"),
        )
        for command, count in (("record", "1 recording"), ("check", "2 tests")):
            out = self.goldens(command).out
            for line in ("A: decorated", "B: in setUp", "C: in setUpClass"):
                self.assertIn(f"skipped {count} of {line}\n", out)

    def test_a_fixture_that_raises_is_an_error(self):
        self.write(case_source())
        self.goldens("record")
        for hook in ("setUp", "tearDown", "setUpClass", "tearDownClass"):
            self.write(case_source(body=f"@classmethod\ndef {hook}(cls): raise KeyError('{hook}')"))
            for command in ("record", "check"):
                self.assertEqual(self.goldens(command, status=2).out.count(f"KeyError: '{hook}'"), 1)

    def test_a_class_may_replace_one_lanes_test(self):
        self.write(case_source(body="@unittest.skip('not here')\ndef test_cpu_fp64(self): pass"))
        self.goldens("record")
        self.assertIn("1 passed, 1 skipped", self.goldens("check").out)

    def test_an_expected_failure_ends_as_under_unittest(self):
        self.write("@unittest.expectedFailure\n" + case_source())
        self.goldens("record")
        self.assertIn("expectedFailure passed", self.goldens("check", status=1).out)
        self.write("@unittest.expectedFailure\n" + case_source(body="scale = 2.0"))
        self.assertIn("expected failure", self.goldens("check").out)
