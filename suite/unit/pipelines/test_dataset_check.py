import collections
import dataclasses
import itertools
import math

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from goldens.pipelines import test_dataset
from goldens.pipelines.reading import first_samples
from suite.unit.pipelines.support import Indexed, PipelineCase, SizedStream, Stream, needs, shard


def row(index):
    return torch.arange(3.0) + index


def raises_at(bad, error=KeyError):
    def sample(index):
        if index == bad:
            raise error("lost")
        return row(index)

    return sample


@dataclasses.dataclass
class Record:
    image: object


class DatasetCase(PipelineCase):
    def assert_found(self, check, pattern, source, **options):
        self.assert_fault(check, pattern, test_dataset, source, **options)
        test_dataset(source, allow=check, **options)


class Reading(DatasetCase):
    def test_callback_gets_the_first_samples_of_every_kind_of_source(self):
        sources = (
            list(range(9)),
            Indexed(int),
            Stream(itertools.count),
            itertools.count(),
            DataLoader(range(99), batch_size=None, num_workers=2),
        )
        for source in sources:
            seen = []
            with self.assertLogs("goldens.pipelines", "INFO") as logs:
                report = test_dataset(source, 5, 2, seen.append)
            self.assertEqual((seen, report.samples, len(report.seconds)), ([0, 1, 2, 3, 4], 5, 5))
            self.assertEqual(sum("took" in line for line in logs.output), 3)

    def test_none_reads_everything(self):
        report = test_dataset(Indexed(row), max_samples=None)
        self.assertEqual((report.samples, report.finished), (12, True))

    def test_bad_arguments(self):
        for options in ({"max_samples": 0}, {"log_interval": 0}, {"allow": ["nans"]}):
            with self.assertRaisesRegex(ValueError, next(iter(options))):
                test_dataset([1], **options)
        with self.assertRaisesRegex(TypeError, "not NoneType"):
            test_dataset(None)

    def test_a_callback_error_passes_through_and_stops_the_workers(self):
        try:
            test_dataset(DataLoader(Indexed(row), num_workers=2), callback=lambda batch: 1 / 0)
        except ZeroDivisionError:
            self.assert_no_workers()
        else:
            self.fail("the error was swallowed")

    def test_first_samples_stops_persistent_workers_and_copies_reused_buffers(self):
        loader = DataLoader(range(9), 2, num_workers=2, persistent_workers=True)
        self.assertEqual([batch.tolist() for batch in first_samples(loader, 2)], [[0, 1], [2, 3]])
        self.assert_no_workers()
        self.assertTrue(loader.persistent_workers)
        buffer = torch.zeros(())
        self.assertEqual(first_samples((buffer.add_(1) for _ in range(2)), 5), [1, 2])

    @needs("datasets")
    def test_hugging_face_dataset(self):
        import datasets

        data = datasets.Dataset.from_dict(
            {"text": ["a", "bb", "", "dddd"] * 8, "ids": [[1], [2, 3], [], [4]] * 8, "score": np.arange(32) / 2}
        )
        self.assertEqual(test_dataset(data, None).samples, 32)
        loader = DataLoader(data.remove_columns("ids").with_format("torch"), 4, shuffle=True, num_workers=2)
        self.assertEqual(test_dataset(loader).samples, 3)
        stream = data.remove_columns("ids").to_iterable_dataset(num_shards=4)
        for source in (stream, DataLoader(stream, 2, num_workers=2), DataLoader(stream.shuffle(seed=0), 2)):
            self.assertEqual(test_dataset(source).samples, 3)
        self.assert_found("nan", r"sample 1.*\['x'\]", datasets.Dataset.from_dict({"x": [0.0, math.nan]}))

    @needs("sklearn")
    def test_digits(self):
        from sklearn.datasets import load_digits

        data = TensorDataset(*map(torch.from_numpy, load_digits(return_X_y=True)))
        self.assertEqual(test_dataset(data, None).samples, 1797)
        self.assertEqual(test_dataset(DataLoader(data, 256, shuffle=True, num_workers=2), None).samples, 8)


class Faults(DatasetCase):
    def test_empty(self):
        for source in ([], Stream(list), DataLoader([], num_workers=2), DataLoader([1], 2, drop_last=True)):
            self.assert_found("empty", "is empty", source)
        for source in ([1], Stream(lambda: [1]), DataLoader([1], 2, num_workers=2)):
            self.assertEqual(test_dataset(source).samples, 1)

    def test_a_sample_that_raises(self):
        self.assert_found("error", "sample 2 raised KeyError: 'lost'", Indexed(raises_at(2)))
        self.assert_found("error", "sample 1 raised.*StopIteration", Indexed(raises_at(1, StopIteration)))
        self.assert_found("error", "sample 2 raised", Stream(lambda: map(raises_at(2), range(9))))
        self.assert_found("error", "sample 1 raised IndexError.*\n__len__ says 12", Indexed([0].__getitem__))
        self.assertEqual(test_dataset(Indexed(raises_at(2)), None, allow="error").errors, 1)
        self.assertEqual(test_dataset(Indexed(raises_at(None)), None).errors, 0)

    def test_a_sample_that_raises_inside_a_shuffled_loader(self):
        for workers in (0, 2):
            loader = DataLoader(Indexed(raises_at(7)), 4, shuffle=True, num_workers=workers)
            self.assert_found("error", r"sample 7 \(in batch \d\) raised KeyError: 'lost'", loader)

    def test_allowing_errors_does_not_pass_a_dataset_of_nothing_else(self):
        self.assert_fault("empty", "all 3 samples", test_dataset, Indexed(lambda i: 1 / 0), allow="error")

    def test_nan(self):
        forms = (
            lambda value: value,
            lambda value: [1, value],
            lambda value: collections.deque([row(0), row(value), collections.UserString("text")]),
            lambda value: collections.deque([1, value]),
            lambda value: np.array([(1, value)], dtype="i4,f4"),
            lambda value: {"a": [(np.float32(value), "text")]},
            lambda value: Record(np.array([[0, value]])),
            lambda value: torch.tensor([value], dtype=torch.bfloat16),
            lambda value: torch.tensor([0, value]).to_sparse(),
            lambda value: torch.tensor(complex(0, value)),
        )
        for form in forms:
            self.assert_found("nan", "NaN in sample 1", [form(1.0), form(math.nan)])
            self.assertEqual(test_dataset([form(1.0), form(-math.inf)]).samples, 2)
        loader = DataLoader(Indexed(lambda i: {"x": row(math.nan if i == 5 else i)}), 2)
        self.assert_found("nan", r"batch 2 \(samples 4, 5\).*\['x'\]\[1, 0\]", loader)

    def test_keys(self):
        self.assert_found("keys", "sample 1 has.*'b'.*sample 0", [{"a": 1}, {"a": 1, "b": 2}])
        self.assert_found("keys", r"at \['m'\]", [{"m": {"a": 1}}, {"m": {"b": 1}}])
        self.assert_found("keys", "1 fields", [(row(0), row(1)), (row(2),)])
        self.assert_found("keys", "sample 1 has", DataLoader([{"a": 1}, {"a": 2, "b": 3}], 2))
        self.assert_fault("keys", "sample 1 has", test_dataset, DataLoader([{"a": 1, "b": 3}, {"a": 2}], 2))
        self.assertEqual(test_dataset([{"a": 1, "b": 2}, {"b": 3, "a": 4}]).samples, 2)

    def test_dtypes(self):
        self.assert_found("dtypes", "sample 1 has float64.*float32", [row(0), row(1).double()])
        self.assert_found("dtypes", r"at \[1\]", [(row(0), 1), (row(1), 0.5)])
        self.assert_found("dtypes", "None", [{"y": 1}, {"y": None}])
        self.assert_found("dtypes", "sample 2.*sample 1", [{"y": []}, {"y": [row(0)]}, {"y": [row(0).long()]}])
        self.assert_found("dtypes", "sample 1 has float64", DataLoader([row(0), row(1).double()], 2))
        evened = DataLoader([row(0), row(1).double()], collate_fn=lambda samples: samples[0].float())
        self.assertEqual(test_dataset(evened).samples, 2)

    def test_varying_lengths_pass(self):
        def sample(n):
            words = ["w" * n] * n
            return {"t": torch.ones(n), "ids": [*range(n)], "w": words, "a": np.array(["w" * n]), "b": [{"x": 1}] * n}

        self.assertEqual(test_dataset(Indexed(sample), None).samples, 12)
        self.assertEqual(test_dataset([(1,), (1, 2)]).samples, 2)
        self.assertEqual(test_dataset([np.array(["w"] * n, dtype=object) for n in (1, 2)]).samples, 2)
        self.assertEqual(test_dataset(DataLoader(Indexed(sample), 5, collate_fn=tuple), None).samples, 3)

    def test_a_loader_that_repeats_one_batch(self):
        stuck = (
            DataLoader(Indexed(lambda i: row(0)), 4),
            DataLoader(Indexed(lambda i: row(0), 999), 4, shuffle=True, num_workers=2),
            DataLoader(Indexed(row), batch_sampler=[[0, 1]] * 5),
            DataLoader(Stream(lambda: itertools.repeat(row(0))), 2),
            DataLoader(Stream(lambda: itertools.repeat(row(0))), 2, num_workers=2),
            Stream(lambda: itertools.chain([row(1)], itertools.repeat(row(0)))),
            itertools.repeat((row(0), row(1))),
        )
        for number, loader in enumerate(stuck):
            with self.subTest(number):
                self.assert_found("repeated_batch", "repeats one batch", loader)
        self.assert_found("repeated_batch", "repeats one batch", stuck[0], max_samples=1)

    def test_ordinary_repetition_passes(self):
        ordinary = (
            Indexed(lambda i: row(0)),
            Stream(lambda: itertools.repeat(torch.zeros(3))),
            DataLoader(Indexed(lambda i: (row(i), 0)), 2),
            DataLoader([0] * 500 + [1] * 500, 2),
            DataLoader(Stream(lambda: [0] * 20 + [1] * 20), 2),
            DataLoader(Indexed(row, 2), batch_sampler=[[0, 1]] * 5),
            DataLoader(Indexed(lambda i: object()), collate_fn=lambda samples: lambda: samples),
        )
        for number, source in enumerate(ordinary):
            with self.subTest(number):
                self.assertEqual(test_dataset(source).samples, 3)

    def test_length(self):
        def stream(actual, declared):
            return SizedStream(lambda: range(shard()[0], actual, shard()[1]), declared)

        for actual, declared in ((2, 9), (3, 2), (5, 3), (1, 0)):
            self.assert_found("length", f"says {declared} samples.*yielded {actual}", stream(actual, declared))
        for workers in (0, 2):
            self.assert_found(
                "length", "says 10.*yielded 9", DataLoader(stream(9, 10), 4, num_workers=workers), max_samples=9
            )
            for length, drop_last in ((16, False), (10, True)):
                loader = DataLoader(stream(length, length), 4, num_workers=workers, drop_last=drop_last)
                self.assertTrue(test_dataset(loader, None).finished)
        self.assert_found("length", "says 5 batches", DataLoader(Indexed(row), sampler=SizedStream(lambda: [0, 1], 5)))
        self.assertTrue(test_dataset(stream(3, 3)).finished)
        self.assertFalse(test_dataset(SizedStream(itertools.count, 2)).finished)

    def test_a_loader_over_a_stream_must_yield_as_many_batches_as_it_says(self):
        class OwnIteration(DataLoader):
            def __iter__(self):
                yield from super().__iter__()

        class OwnLength(DataLoader):
            def __len__(self):
                return 2

        def stream(length, turn=1):
            return SizedStream(lambda: (n for n in range(length) if n // turn % shard()[1] == shard()[0]), length)

        more = DataLoader(stream(10), 4, num_workers=2)
        self.assert_found("length", r"len\(loader\) says 3 batches.*yielded 4\. Each worker", more)
        self.assert_fault("length", "yielded 4", test_dataset, more, allow=["repeated_stream", "shared_generator"])
        fewer = DataLoader(stream(12), 4, num_workers=2, drop_last=True)
        self.assert_found("length", "says 3 batches.*yielded 2", fewer)
        self.assert_found("length", "says 3 batches.*yielded 4", OwnIteration(stream(10), 4, num_workers=2))
        self.assert_found("length", "says 2 batches.*yielded 3", OwnLength(Stream(lambda: range(10)), 4))
        for loader in (DataLoader(stream(10, turn=4), 4, num_workers=2), DataLoader(stream(3), None, num_workers=2)):
            self.assertTrue(test_dataset(loader).finished)
