import hashlib
import os
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from goldens.timing.crowding import ThreadTimes, seconds_lost, thread_times, wait_for_idle_threads


def waited(*waits):
    return {str(thread): ThreadTimes(1, wait) for thread, wait in enumerate(waits)}


class SecondsLostTest(unittest.TestCase):
    def test_the_waits_of_several_threads_add_up_to_at_most_the_sample(self):
        self.assertEqual(seconds_lost(waited(5, 7), waited(5.25, 7.5), 1), 0.75)
        self.assertEqual(seconds_lost(waited(5, 7), waited(5.75, 7.5), 1), 1)

    def test_a_thread_that_started_during_the_sample_counts(self):
        self.assertEqual(seconds_lost(waited(5), waited(5.25, 0.5), 1), 0.75)

    def test_one_thread_among_idle_ones_loses_nothing(self):
        self.assertEqual(seconds_lost(waited(5, 7), waited(5.5, 7), 1), 0)

    def test_many_threads_that_only_woke_up_lose_nothing(self):
        self.assertEqual(seconds_lost({}, waited(*[0.01] * 128), 1), 0)


class ThreadTimesTest(unittest.TestCase):
    def test_a_system_that_does_not_tell_gives_nothing(self):
        with mock.patch("goldens.timing.crowding._THREADS", Path("no such folder")):
            self.assertEqual(thread_times(), {})

    @unittest.skipUnless(thread_times(), "this system does not tell how long threads wait")
    def test_threads_that_share_one_core_lose_time(self):
        core, data, together = min(os.sched_getaffinity(0)), bytes(30_000_000), threading.Barrier(3)

        def work(_):
            os.sched_setaffinity(0, {core})  # This pins the calling thread alone.
            together.wait()
            hashlib.sha256(data)  # It releases the GIL.

        with ThreadPoolExecutor(3) as pool:
            before, start = thread_times(), time.perf_counter()
            list(pool.map(work, range(3)))
            seconds = time.perf_counter() - start
            self.assertGreater(seconds_lost(before, thread_times(), seconds), 0)


class WaitForIdleThreadsTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.threads, self.naps = Path(folder.name), 0
        self.set_state(threading.get_native_id(), "R (running)")
        self.set_state(0, "R (running)")

    def set_state(self, thread, state):
        (self.threads / str(thread)).mkdir(exist_ok=True)
        (self.threads / str(thread) / "status").write_bytes(f"Name:\tpython\nState:\t{state}\n".encode())

    def naps_taken(self, idle_after):
        def sleep(_):
            self.naps += 1
            if self.naps == idle_after:
                self.set_state(0, "S (sleeping)")

        clock = mock.Mock(sleep=sleep, monotonic=lambda: self.naps / 1000)
        with mock.patch.multiple("goldens.timing.crowding", _THREADS=self.threads, time=clock):
            wait_for_idle_threads()
        return self.naps

    def test_it_returns_once_the_other_threads_sleep(self):
        self.assertEqual(self.naps_taken(idle_after=3), 3)

    def test_it_gives_up_on_a_thread_that_never_rests(self):
        self.assertEqual(self.naps_taken(idle_after=None), 50)
