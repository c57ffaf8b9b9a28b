import itertools
import random
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from goldens.pipelines import get_dataloader, test_dataset
from goldens.pipelines.reading import first_samples
from goldens.pipelines.shuffling import ShuffledIndices
from suite.unit.pipelines.support import PipelineCase


def numbers(text):
    return [int(word) for word in text.split()]


def as_lists(loader, count=3):
    return [[part.tolist() for part in batch] for batch in first_samples(loader, count)]


class TextLoader(PipelineCase):
    def write(self, data, name="corpus.txt"):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        path = Path(folder.name, name)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def test_default_batches_are_new_windows_of_the_packaged_text(self):
        rows = set()
        for x, y in itertools.islice(get_dataloader(), 20):
            self.assertEqual((x.shape, y.shape, x.dtype, y.dtype), ((32, 512), (32, 512), torch.int64, torch.int64))
            self.assertTrue(torch.equal(x[:, 1:], y[:, :-1]))
            rows.update(bytes(row) for row in x.tolist())
        self.assertEqual(len(rows), 20 * 32)
        self.assertEqual(test_dataset(get_dataloader(num_workers=2)).samples, 3)

    def test_next_advances(self):
        loader = get_dataloader(8, 2)
        self.assertEqual([[part.tolist() for part in next(loader)] for _ in range(3)], as_lists(loader))

    def test_order_is_pinned(self):
        path = self.write(" ".join(map(str, range(41))))
        x, _ = next(iter(get_dataloader(4, 12, path, numbers)))
        self.assertEqual(x[:, 0].tolist(), [0, 16, 36, 20, 12, 32, 8, 24, 4, 28, 27, 7])
        sampler = ShuffledIndices(8, seed=0)
        self.assertEqual([list(sampler), list(sampler)], [[6, 1, 7, 0, 5, 3, 2, 4], [5, 4, 1, 0, 3, 7, 2, 6]])

    def test_one_pass_predicts_each_token_once(self):
        draw = random.Random(0)
        for _ in range(25):
            seq_len, length = draw.randint(1, 30), draw.randint(40, 400)
            cut = draw.randint(1, length - 1)
            parts = (range(cut), range(cut, length))
            files = [self.write("".join(str(n) + draw.choice(" \n") for n in part)) for part in parts]
            with (
                self.subTest(seq_len=seq_len, length=length),
                mock.patch("goldens.pipelines.corpus._PIECE_CHARACTERS", 16),
            ):
                ordered = get_dataloader(seq_len, 3, files, numbers, shuffle=False, epochs=1)
                targets = torch.cat([y.flatten() for _, y in ordered]).tolist()
                self.assertEqual(targets, list(range(1, (length - 1) // seq_len * seq_len + 1)))
                mixed = torch.cat([y.flatten() for _, y in get_dataloader(seq_len, 3, files, numbers, epochs=1)])
                self.assertEqual((len(mixed), len(mixed.unique())), (len(targets), len(targets)))

    def test_only_the_seed_changes_the_order(self):
        before = torch.get_rng_state()
        expected = as_lists(get_dataloader(16, 4), 5)
        self.assertTrue(torch.equal(before, torch.get_rng_state()))
        self.assertEqual(as_lists(get_dataloader(16, 4, num_workers=2), 5), expected)
        self.assertNotEqual(as_lists(get_dataloader(16, 4, seed=1), 5), expected)

    def test_saved_forms_give_the_same_batches_even_if_the_tokenizer_marks_each_piece(self):
        text = "".join(f"línea {n} 猫🙂\n" for n in range(9000))
        windows = text.replace("\n", "\r\n")
        forms = [text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), windows, windows.encode("utf-16")]
        for tokenizer in (None, lambda piece: [0, *piece.encode()]):
            results = [as_lists(get_dataloader(64, 8, self.write(form), tokenizer)) for form in forms]
            self.assertEqual(results, results[:1] * len(forms))

    def test_bad_files_are_named_at_once(self):
        good = self.write("enough text " * 9, "good.txt")
        for data, cause in ((b"", "is empty"), (b"\xef\xbb\xbf", "is empty"), (b"a" * 300_000 + b"\xff", "decode")):
            with self.subTest(cause), self.assertRaisesRegex(ValueError, rf"bad\.txt.*{cause}"):
                get_dataloader(8, 2, [good, self.write(data, "bad.txt")])
        for data in (bytes(400), "“Quoted words”".encode("utf-16-le")):
            with self.assertRaisesRegex(ValueError, r"bad\.txt is full of zero bytes"):
                get_dataloader(8, 2, self.write(data, "bad.txt"))
        with self.assertRaisesRegex(FileNotFoundError, r"absent\.txt"):
            get_dataloader(8, 2, good.with_name("absent.txt"))
        with self.assertRaisesRegex(ValueError, "not a regular file"):
            get_dataloader(8, 2, good.parent)

    def test_one_window_is_enough_and_less_is_not(self):
        with self.assertRaisesRegex(ValueError, r"corpus\.txt: the text has 4 tokens, shorter than one window"):
            get_dataloader(4, 2, self.write("abcd"))
        self.assertEqual(as_lists(get_dataloader(4, 2, self.write("abcde")), 1), [[[[*b"abcd"]] * 2, [[*b"bcde"]] * 2]])

    def test_a_file_emptied_while_in_use_does_not_hang(self):
        path = self.write("some words")
        loader = get_dataloader(4, 2, path)
        path.write_bytes(b"")
        with self.assertRaisesRegex(ValueError, r"corpus\.txt.*too short"):
            next(loader)

    def test_tokenizer_results(self):
        expected = as_lists(get_dataloader(8, 2))
        for wrap in (list, iter, np.array, lambda ids: torch.tensor([ids]), lambda ids: {"input_ids": ids}):
            self.assertEqual(as_lists(get_dataloader(8, 2, tokenizer=lambda t, w=wrap: w([*t.encode()]))), expected)
        for tokenizer in (str.split, lambda text: [0.5] * 99, lambda text: None, "gpt2"):
            with self.assertRaisesRegex(TypeError, "tokenizer"):
                get_dataloader(8, 2, tokenizer=tokenizer)

    def test_bad_arguments(self):
        for name, value in (("seq_len", 0), ("bsz", 2.0), ("epochs", 0), ("files", []), ("num_workers", -1)):
            with self.assertRaisesRegex(ValueError, name):
                get_dataloader(**{name: value})

    def test_memory_does_not_grow_with_a_corpus_that_is_one_line(self):
        def peak(megabytes):
            path = self.write(b"x" * (megabytes << 20))
            tracemalloc.start()
            try:
                self.assertEqual(sum(len(x) for x, _ in get_dataloader(4096, 8, path, epochs=1)), megabytes * 256 - 1)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        self.assertLess(peak(16), 1.1 * peak(2))
