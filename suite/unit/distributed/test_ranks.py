import os
import socket
import subprocess
import sys
from pathlib import Path

import goldens
from goldens.distributed import launch
from suite.unit.distributed import subjects
from suite.unit.distributed.support import checked
from suite.unit.support.folders import FolderTest

ROOT = Path(__file__).parents[3]


def running_ranks():
    assert checked(subjects.Net, "ddp").ok
    return launch._running[os.getpid(), 2].processes


class Ranks(FolderTest):
    def test_a_rank_that_dies_is_an_error_and_none_is_left(self):
        ranks = running_ranks()
        self.assertIs(running_ranks(), ranks)
        with self.assertRaisesRegex(goldens.GoldenError, "rank 1 of 2 exited with status 7"):
            checked(subjects.Net, "dies")
        self.assertNotIn(None, [rank.exit_status() for rank in ranks])

    def test_a_rank_that_raises_while_the_other_waits_is_an_error(self):
        with self.assertRaisesRegex(goldens.GoldenError, "rank 1 of 2 cannot go on: .* ValueError: planted"):
            checked(subjects.Net, "raises")

    def test_ranks_start_again_and_end_with_their_parent(self):
        for rank in running_ranks():
            rank.ask_to_stop()  # What the parent's death does.
            self.assertEqual(rank.exit_status(60), 1)
        launch.close_all()

    def test_under_torchrun_all_get_one_verdict_and_an_error_ends_the_run(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        run = subprocess.run(
            [*torchrun, *address, "-m", "suite.unit.distributed.under_torchrun", self.folder],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        self.assertRegex(run.stderr, "rank 1 of 2 cannot go on: Net: setting up raises raised ValueError: planted")
        self.assertNotEqual(run.returncode, 0)
        first, second = ((self.folder / f"{rank}.txt").read_text() for rank in range(2))
        self.assertEqual(first, second)
        self.assertRegex(first, r"ddp\]: ok\n.*by_hand\]: ok\n.*one_copy\]: the math changed")
