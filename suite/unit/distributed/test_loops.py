"""Training loops on several ranks, against one process."""

import unittest

import goldens
from suite.unit.distributed import subjects
from suite.unit.distributed.support import checked


class LoopsOnRanksTest(unittest.TestCase):
    def checked(self, owner, via, precision="fp32"):
        try:
            return checked(owner, via, precision, against=subjects.Loop)
        except goldens.Unavailable as error:
            self.skipTest(str(error))

    def assert_passes(self, via):
        for precision in ("fp32", "fp16"):
            result = self.checked(subjects.Loop, via, precision)
            self.assertTrue(result.ok, result)
            self.assertGreater(len(result.findings), 50)

    def test_ddp_matches_one_process(self):
        self.assert_passes("ddp")

    def test_fsdp2_matches_one_process(self):
        self.assert_passes("fsdp2")

    def test_a_missing_all_reduce_shows_in_the_gradients(self):
        result = self.checked(subjects.Loop, "no_all_reduce")
        self.assertEqual((result.step, result.stage, result.culprit), (0, "gradients", None), result)
        self.assertIn("the fault shows only on 2 ranks", str(result))

    def test_ranks_that_take_the_same_rows_show_in_the_data(self):
        result = self.checked(subjects.SameRows, "ddp")
        self.assertEqual((result.step, result.stage, result.culprit), (0, "data", None), result)
        self.assertIn("the fault shows only on 2 ranks", str(result))

    def test_a_bug_of_the_loop_is_placed_under_sharding(self):
        result = self.checked(subjects.LateSchedule, "fsdp2")
        self.assertIn("lr of group 0 is 0.00666667, was 0.0025", str(result))
        self.assertNotIn("only on 2 ranks", str(result))

    def test_a_name_that_matches_nothing_is_refused_with_the_case(self):
        with self.assertRaisesRegex(goldens.GoldenError, "Misspelt: 'mixr' names no module"):
            self.checked(subjects.Misspelt, "tensor_parallel")

    def test_yielded_sums_and_rows_and_an_average_on_one_rank(self):
        self.assertTrue(result := checked(subjects.Summing, "ddp"), result)

    def test_a_mean_of_the_ranks_means_fails(self):
        result = checked(subjects.MeanOfMeans, "ddp")
        self.assertEqual((result.ok, result.step, result.only_in_parallel), (False, 0, True), result)

    def test_dropout_and_batch_statistics_are_refused_with_the_reason(self):
        for owner, reason in ((subjects.WithDropout, "dropout"), (subjects.WithBatchNorm, "statistics of the batch")):
            with self.assertRaisesRegex(goldens.GoldenError, reason):
                checked(owner, "ddp")
