"""Each kind of file is read, and bad input gets an error that names its cause."""

import importlib.util
import os
import pickle
import sys
import unittest
import zipfile
from unittest import mock

import numpy as np
import torch
from torch import nn

import goldens
from goldens.foreign import files
from suite.unit.foreign.support import VOCABULARY, net_case, only, port
from suite.unit.support.folders import FolderTest, small_case

needs_safetensors = unittest.skipUnless(importlib.util.find_spec("safetensors"), "needs: pip install safetensors")


class PortTest(FolderTest):
    def setUp(self):
        super().setUp()
        self.case = net_case()
        self.given = goldens.dump(self.case)

    def refused(self, words, tensors, dtype=None, case=None):
        with self.assertRaisesRegex(goldens.GoldenError, words):
            goldens.compare(case or self.case, tensors, dtype)


class Files(PortTest):
    def test_bf16_is_read_from_npz_and_npy_as_jax_writes_it(self):
        arrays = {n: t.view(torch.int16).numpy().view("V2") for n, t in port(self.given, torch.bfloat16).items()}
        np.savez(self.folder / "run.npz", **arrays)
        for name, array in arrays.items():
            np.save(self.folder / f"{name}.npy", array)
        for path in (self.folder / "run.npz", str(self.folder)):
            result = goldens.compare(self.case, path)
            self.assertEqual((result.ok, result.precision, len(result.rows)), (True, "bf16", len(arrays)))

    @needs_safetensors
    def test_safetensors_are_written_and_read(self):
        from safetensors.torch import load_file, save_file

        path = self.folder / "run.safetensors"
        goldens.dump(self.case, path)
        save_file({name: t.contiguous() for name, t in port(load_file(path), torch.bfloat16).items()}, path)
        self.assertTrue(goldens.compare(self.case, path, torch.bfloat16).ok)
        path.write_bytes(path.read_bytes()[:-10])
        self.refused("truncated", path)
        with mock.patch.dict(sys.modules, safetensors=None):
            self.refused("pip install safetensors", path)

    def test_anything_with_dlpack_is_read(self):
        z = port(self.given)["z"]

        class Foreign:
            __dlpack__, __dlpack_device__ = z.__dlpack__, z.__dlpack_device__

        self.assertEqual(goldens.compare(self.case, {"a": [Foreign()]}).rows[0].name, "a.0")
        self.refused("cannot be read as numbers", {"z": "text"})
        self.refused("Give a dict", z)

    def test_a_damaged_file_is_refused(self):
        for name, save in (("run.npz", np.savez), ("run.npy", np.save)):
            save(path := self.folder / name, np.ones(100))
            for size in (path.stat().st_size - 30, 40, 0):
                path.write_bytes(path.read_bytes()[:size])
                self.refused("truncated", path)
        self.refused("could not be read", self.folder / "absent.npz")

    def test_a_pickle_is_never_loaded(self):
        marker = self.folder / "ran"

        class Payload:
            def __reduce__(self):
                return marker.mkdir, ()

        (self.folder / "plain.npz").write_bytes(pickle.dumps(Payload()))
        np.savez(self.folder / "inside.npz", z=np.array([Payload()]))
        for name in ("run.pt", "torch.npz"):
            torch.save(Payload(), self.folder / name)
        for name in ("plain.npz", "inside.npz", "run.pt", "torch.npz"):
            self.refused("pickle", self.folder / name)
        self.assertFalse(marker.exists())

    def test_a_file_is_refused_by_its_unpacked_size(self):
        np.savez_compressed(path := self.folder / "run.npz", z=np.zeros(100_000))
        with mock.patch.object(files, "MOST_BYTES", 100_000):
            self.refused("the limit is", path)
        with zipfile.ZipFile(path, "w") as archive, archive.open("z.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
        self.refused("does not fit", path)

    @unittest.skipUnless(os.name == "posix", "needs links")
    def test_a_dump_is_written_through_a_link(self):
        (link := self.folder / "link.npz").symlink_to(self.folder / "given.npz")
        goldens.dump(self.case, link)
        self.assertTrue(link.is_symlink())
        self.assertEqual(files.read_arrays(self.folder / "given.npz").keys(), self.given.keys())


class Runs(PortTest):
    def test_a_wrong_dtype_is_refused(self):
        half, single = port(self.given, torch.bfloat16), port(self.given)
        self.refused("--dtype bf16", half, torch.float32)
        self.refused("--dtype bf16", half, torch.float16)
        self.refused("--dtype bf16", {name: t.float() for name, t in half.items()}, torch.float32)
        self.refused("--dtype fp32", single, torch.bfloat16)
        self.refused("not a lane's dtype", single, torch.int8)

    def test_other_inputs_are_refused(self):
        ids = (self.given["input 0"] + 1) % VOCABULARY
        saved = port(self.given | {"input 0": ids})
        for tensors in (saved, only(saved, "z") | {"input 0": ids}, only(saved, "x0", "z") | {"ids": ids}):
            self.refused("another input 0 than the dump's", tensors)

    def test_nothing_paired_is_an_error(self):
        for tensors in ({"a": np.arange(35.0).reshape(5, 7)}, self.given):
            self.refused("none of the port's tensors", tensors)
        self.refused("no tensors", {})

    def test_a_case_that_draws_is_refused(self):
        self.refused("random numbers", {"y": np.ones((4, 8))}, case=small_case(nn.Dropout, train=True))
