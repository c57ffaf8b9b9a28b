"""Format 2's own fields, and the upgrade from format 1."""

import json
import math
import shutil
from dataclasses import replace

import torch

import goldens
from goldens import GoldenError
from goldens.judge.golden import FORMAT
from goldens.numerics.segment_error import SegmentError
from goldens.spec.lanes import FP16, Column
from goldens.store import seal
from goldens.store.files import load
from goldens.store.reader import decode
from goldens.store.writer import encode
from goldens.tolerance.segments import ANY_ERROR, RecordedSegments
from suite.unit.store.test_format_1 import CASES, HERE
from suite.unit.support.cases import CoreTest
from suite.unit.support.folders import small_case


def with_index(data, change):
    offset, length, _ = seal.unseal(data)
    index = json.loads(data[offset : offset + length])
    change(index)
    text = json.dumps(index).encode()
    return seal.seal(data + text, len(data), len(text))


class Fields(CoreTest):
    def test_steps_come_back_as_they_were_stored(self):
        steps = RecordedSegments({"a output": ANY_ERROR}, {"grad w": SegmentError(0.2, 0.0, 1.5)}, {"grad w": 2.5})
        golden = replace(self.record(small_case()), segments={Column(FP16, "cuda"): steps}, model_ran=False)
        read = decode(encode(golden))
        self.assertEqual((read.segments, read.model_ran), (golden.segments, False))
        for row in ([1.0, 1.0], [-1.0, 0.0, 0.0], [math.nan, 0.0, 0.0]):
            broken = with_index(encode(golden), lambda index, row=row: index["steps"]["cuda fp16"]["own"].update(w=row))
            self.assertRaisesRegex(GoldenError, "segment's error is malformed", decode, broken)

    def test_an_option_that_a_file_lacks_has_its_default_and_records_nothing(self):
        self.record(small_case())
        self.assertNotIn(b'"stepwise"', self.path.read_bytes())
        self.assertTrue(self.record(small_case()).options.stepwise)
        self.assertEqual(self.recording.status, "unchanged")

    def test_what_a_later_release_added_is_refused_by_name(self):
        data = encode(self.record(small_case()))
        for change in (lambda index: index.update(later=1), lambda index: index["options"].update(later=1)):
            self.assertRaisesRegex(GoldenError, "'later'.*Upgrade", decode, with_index(data, change))


class Upgrade(CoreTest):
    def test_record_upgrades_format_1_once_says_why_and_keeps_its_truth(self):
        for name in ("keep", "reference", "fp32_truth"):
            with self.subTest(name):
                shutil.copy(HERE / f"{name}.h5", self.path)
                case, old = CASES[name][0](), load(self.path)
                self.assertEqual(goldens.check(case, self.path, dtype=torch.float16).segmented, 0)
                new = self.record(case, None)
                self.assertIn(f"upgraded to format {FORMAT}", str(self.recording))
                self.assertEqual((old.format, new.format, list(new.tensors)), (1, FORMAT, list(old.tensors)))
                for key, truth in old.tensors.items():
                    if truth.values is not None:
                        self.assertEqual(truth.values.tobytes(), new.tensors[key].values.tobytes())
                self.assertEqual(new.tolerances[FP16], old.tolerances[FP16])
                self.assertEqual(bool(self.verdict("ok", case, torch.float16).segmented), name != "fp32_truth")
                self.record(case, None)
                self.assertEqual(self.recording.status, "unchanged")
