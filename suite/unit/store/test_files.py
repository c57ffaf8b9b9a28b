import errno
import hashlib
import os
import random
import stat
import unittest
from dataclasses import replace
from unittest import mock

import h5py
import numpy as np
import torch

from goldens.base.errors import DamagedGolden, GoldenError, Refused
from goldens.numerics.summary import WHOLE, Gap, summarise
from goldens.spec.keys import Key, Kind
from goldens.store import limits, seal
from goldens.store.files import load, save
from goldens.store.paths import file_stem
from goldens.store.reader import decode
from goldens.store.writer import dataset_path, encode
from suite.fuzz.golden import fuzz
from suite.unit.run.test_outputs import exotic
from suite.unit.support.cases import golden_of
from suite.unit.support.folders import WIDE, FolderTest, small_case

ODD_NAMES = ["", "%", "%25", ".", "..", "a/b", "a%2Fb", "/", "A", "a", " a", "\0", "\n", "\ud800", "%D800", "\xd800"]
ODD_NAMES += ["é", "e\u0301", "重み", "[" * 99, '\\"', "x" * 70_000, "x" * 70_001]


class FileTest(FolderTest):
    @classmethod
    def setUpClass(cls):
        cls.golden = golden_of(exotic(dtypes=WIDE, budget=0))
        cls.data = encode(cls.golden)

    def refused(self, data, message):
        self.path.write_bytes(data)
        with self.assertRaisesRegex(DamagedGolden, message) as caught:
            load(self.path)
        self.assertIn(str(self.path), str(caught.exception))

    def with_index(self, text):
        return seal.seal(self.data + text, len(self.data), len(text))

    def test_equal_content_gives_equal_bytes(self):
        self.assertEqual(encode(golden_of(exotic(dtypes=WIDE, budget=0))), self.data)
        self.assertEqual(encode(decode(self.data)), self.data)

    def test_no_object_holds_a_time(self):
        self.path.write_bytes(self.data)
        with h5py.File(self.path) as file:
            names = ["/"]
            file.visit(names.append)
            self.assertEqual({h5py.h5g.get_objinfo(file[name].id).mtime for name in names}, {0})

    def test_the_header_is_as_documented(self):
        self.assertEqual(self.data[:12], b"\x89GOLDENS\r\n\x1a\n")
        self.assertEqual(self.data[12:44], hashlib.sha256(self.data[44:]).digest())
        self.assertEqual(self.data[44:56], (4).to_bytes(4, "little") + len(self.data).to_bytes(8, "little"))
        self.assertEqual(self.data[72:516], bytes(440) + b"\x89HDF")

    def test_plain_h5py_shows_what_the_reader_reads(self):
        save(self.golden, self.path)
        tensors = {key: s for key, s in load(self.path).tensors.items() if s.values is not None}
        with h5py.File(self.path) as file:
            self.assertEqual(file["grad/linear.weight"].shape, (8, 8))
            for key, summary in tensors.items():
                np.testing.assert_array_equal(summary.values, self.golden.tensors[key].values, strict=True)
                if not summary.buckets:
                    np.testing.assert_array_equal(file[dataset_path(key)][()], summary.values, strict=True)
            sketches = np.concatenate([summary.values for summary in tensors.values() if summary.buckets])
            np.testing.assert_array_equal(file["sketches"], sketches)
            self.assertEqual(file["tolerances"][1].tolist(), list(map(list, self.golden.tolerances["fp32"].values())))

    def test_odd_names_stay_apart(self):
        tensors = {Key(Kind.OUTPUT, name): summarise(torch.tensor(n), WHOLE) for n, name in enumerate(ODD_NAMES)}
        bounds = {column: dict.fromkeys(tensors, Gap(0.0, 0.0)) for column in self.golden.tolerances}
        save(replace(self.golden, name="a/b\n\ud800", tensors=tensors, tolerances=bounds, output_dtypes={}), self.path)
        found = {key: summary.values.item() for key, summary in load(self.path).tensors.items()}
        self.assertEqual(found, {key: number for number, key in enumerate(tensors)})

    def test_file_names_differ_even_without_case(self):
        stems = [file_stem(name) for name in ("Net", "net", "a/b", "a-b", "重み", "重さ", "..", "CON", "x" * 300)]
        self.assertEqual(len({stem.lower() for stem in stems}), len(stems))
        self.assertEqual(stems[0], f"Net-{hashlib.sha256(b'Net').hexdigest()[:8]}")
        for stem in stems:
            self.assertRegex(stem, r"^\w[\w-]{9,69}$")

    def test_each_kind_of_damage_is_named(self):
        for data, message in (
            (b"", "is empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
            (self.data[:5], "truncated"),
            (self.data[:100], "truncated"),
            (self.data[:-1], "truncated"),
            (self.data + b"\n", "checksum"),
            (self.data.replace(b"\r\n", b"\n"), "line ends"),
            (self.data.replace(b"\n", b"\r\n"), "line ends"),
            (self.data[seal.SIZE :], "another program"),
            (b"text" * 200, "not a golden"),
            (seal.seal(self.data, *seal.unseal(self.data)[:2], version=seal.VERSION + 1), "newer.*Upgrade"),
            (seal.seal(self.data, len(self.data), 9), "outside the file"),
            (self.with_index(b"{}"), "malformed"),
            (self.with_index(b"[" * 100_000), "nests deeper"),
        ):
            with self.subTest(message):
                self.refused(data, message)

    def test_no_single_byte_corruption_is_read(self):
        rng = random.Random(0)
        for at in [*range(80), *rng.sample(range(80, len(self.data)), 920)]:
            data = bytearray(self.data)
            data[at] ^= rng.randrange(1, 256)
            self.assertRaisesRegex(DamagedGolden, "damaged|line ends", decode, bytes(data))

    def test_limits_hold_for_reading_and_writing(self):
        for limit, written in (("MAX_FILE_BYTES", Refused), ("MAX_TENSORS", Refused), ("MAX_INDEX_BYTES", GoldenError)):
            with self.subTest(limit), mock.patch.object(limits, limit, 9):
                self.refused(self.data, "over 9")
                self.assertRaises(written, save, self.golden, self.folder / "new.h5")
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_a_path_that_is_no_file(self):
        self.assertRaisesRegex(GoldenError, "is not a file", load, self.folder)
        self.path.touch()
        self.assertRaisesRegex(GoldenError, "cannot be read", load, self.path / "below")
        self.assertRaisesRegex(GoldenError, "could not be written", save, self.golden, self.path / "below")

    @unittest.skipUnless(os.name == "posix", "needs file modes and links")
    def test_the_mode_is_the_usual_one_and_survives_as_does_a_link(self):
        self.addCleanup(os.umask, os.umask(0o027))
        save(self.golden, self.path)
        self.assertEqual(stat.S_IMODE(self.path.stat().st_mode), 0o640)
        self.path.chmod(0o664)
        (link := self.folder / "link.h5").symlink_to(self.path)
        save(replace(self.golden, name="Other"), link)
        self.assertEqual((stat.S_IMODE(self.path.stat().st_mode), load(self.path).name), (0o664, "Other"))

    def test_a_full_disk_or_an_interrupt_leaves_the_old_golden_alone(self):
        self.path.write_bytes(self.data)
        other = golden_of(small_case(dtypes=WIDE))
        for error, raised in ((OSError(errno.ENOSPC, "No space"), GoldenError), (KeyboardInterrupt, KeyboardInterrupt)):
            with mock.patch("os.fsync", side_effect=error):
                self.assertRaises(raised, save, other, self.path)
            self.assertEqual((list(self.folder.iterdir()), self.path.read_bytes()), ([self.path], self.data))

    def test_the_fuzzer_finds_nothing(self):
        tally, faults = fuzz(0, range(150))
        self.assertEqual(faults, {})
        self.assertGreater(tally["restructured accepted"], 10)
