import unittest

import goldens
from goldens.distributed import DDP, FSDP2, TensorParallel
from goldens.distributed.gatherer import Cut, cut_of
from suite.unit.distributed import subjects
from suite.unit.distributed.support import checked


class Healthy(unittest.TestCase):
    def assert_passes(self, owner, *vias):
        for via in vias:
            for precision in ("fp64", "fp32"):
                try:
                    result = checked(owner, via, precision)
                except goldens.Unavailable as error:
                    self.skipTest(str(error))
                self.assertTrue(result.ok, result)
                self.assertGreater(len(result.findings), 3)

    def test_an_uneven_batch_with_an_input_gradient(self):
        self.assert_passes(subjects.Net, "ddp")

    def test_each_form_of_tensor_parallelism(self):
        self.assert_passes(subjects.Net, "tensor_parallel", "dtensor", "sharded_output", "by_hand")

    def test_other_batch_dimensions_means_and_unused_parameters(self):
        self.assert_passes(subjects.Layouts, "ddp", "fsdp2")

    def test_a_loss_that_leaves_an_output_out(self):
        self.assert_passes(subjects.LayoutsWithLoss, "ddp", "fsdp2")

    def test_a_reference_with_other_names(self):
        self.assert_passes(subjects.WithReference, "ddp", "tensor_parallel")

    def test_sums_counts_and_means_over_unequal_numbers_of_tokens(self):
        self.assert_passes(subjects.Tokens, "ddp", "fsdp2")

    def test_weighting_the_ranks_hides_no_fault(self):
        result = checked(subjects.Tokens, "no_all_reduce")
        self.assertEqual([finding.key for finding in result.findings if not finding.ok], ["grad embedding.weight"])

    def test_an_output_that_couples_the_samples_is_refused(self):
        with self.assertRaisesRegex(goldens.GoldenError, "output rows cannot be put together from 2 parts"):
            checked(subjects.Coupled, "ddp")

    def test_each_rank_makes_only_its_shards_of_a_large_model(self):
        self.assert_passes(subjects.FromMeta, "fsdp2")

    def test_a_task(self):
        self.assert_passes(subjects.Task, "ddp")

    def test_one_gathered_tensor_lives_at_a_time(self):
        self.assert_passes(subjects.OneAtATime, "tensor_parallel", "fsdp2")

    def test_one_gathered_tensor_lives_at_a_time_with_a_reference(self):
        self.assert_passes(subjects.OneAtATimeWithReference, "tensor_parallel")


class Planted(unittest.TestCase):
    def wrong(self, via, verdict):
        result = checked(subjects.Net, via)
        self.assertEqual(result.verdict, verdict, result)
        self.assertIn("one process still matches", str(result))
        self.assertIn("Recording again would not help", str(result))
        return {finding.key: finding.error for finding in result.findings if not finding.ok}

    def test_a_missing_all_reduce_of_gradients(self):
        self.assertEqual(set(self.wrong("no_all_reduce", "math")), {"grad 0.weight", "grad 0.bias", "grad 2.weight"})

    def test_a_sum_in_place_of_a_mean(self):
        self.assertAlmostEqual(self.wrong("summed", "math")["grad 0.weight"], 1.0)

    def test_a_missing_all_reduce_in_a_sharded_layer(self):
        self.assertIn("output", self.wrong("no_forward_reduce", "math"))
        self.assertEqual(set(self.wrong("no_backward_reduce", "math")), {"input_grad 0"})

    def test_a_reduction_in_lower_precision(self):
        self.assertIn("grad 0.weight", self.wrong("in_bf16", "precision"))

    def test_a_change_to_the_model_itself_is_blamed_on_its_module(self):
        for via in ("ddp", "tensor_parallel", "fsdp2"):
            try:
                result = checked(subjects.Changed, via, against=subjects.Layouts)
            except goldens.Unavailable as error:
                self.skipTest(str(error))
            self.assertEqual((result.verdict, result.culprit), ("math", "net.1"), result)
            self.assertNotIn("one process still matches", str(result))

    def test_a_wrong_copy_on_the_second_rank(self):
        self.assertIn("is wrong on rank 1 only", str(checked(subjects.Net, "one_copy")))


class Refusals(unittest.TestCase):
    def test_what_cannot_match_one_process(self):
        for variant, cause in enumerate(["draws random numbers", "0 takes statistics of the batch", "a batch of 1"]):
            with self.assertRaisesRegex(goldens.GoldenError, cause):
                checked(subjects.Refused, "ddp", variant=variant)

    def test_names_that_match_nothing(self):
        with self.assertRaisesRegex(goldens.GoldenError, "Net: '3' names no module"):
            checked(subjects.Net, "typo")
        with self.assertRaisesRegex(goldens.GoldenError, "batch_dim names 'x', but the inputs are '0'"):
            checked(subjects.Net, "unknown_input")

    def test_a_class_that_the_ranks_cannot_import(self):
        class Local(subjects.Net):
            pass

        with self.assertRaisesRegex(goldens.GoldenError, "at the top level of a file"):
            checked(Local, "ddp")

    def test_bad_declarations(self):
        for declare, cause in [
            (lambda: DDP(ranks=1), "at least 2"),
            (lambda: DDP(batch_dim="first"), "batch_dim must be"),
            (lambda: FSDP2("blocks.*"), "units must be a list"),
            (lambda: TensorParallel({}), "takes a dict"),
            (lambda: type("Slip", (subjects.Net,), {}, parallel=[DDP]), "parallel must be a list"),
            (lambda: type("Slip", (subjects.Net,), {}, parallel=DDP()), "parallel must be a list"),
            (lambda: type("Slip", (subjects.Net,), {}, parallel=[DDP(), DDP()]), "both give the test"),
        ]:
            with self.assertRaisesRegex(goldens.GoldenError, cause):
                declare()


class Cuts(unittest.TestCase):
    def test_shapes_tell_the_dimension(self):
        self.assertEqual(cut_of((4, 3, 4), [(4, 2, 4), (4, 1, 4)]), Cut(1, [2, 1]))
        self.assertEqual(cut_of((3, 2), [(3, 2), (0, 2)]), Cut(0, [3, 0]))
        for parts in ([(4, 4)] * 2, [(2, 2)] * 2, [(2, 4), None], [(2,), (2,)]):
            self.assertIsNone(cut_of((4, 4), parts))
