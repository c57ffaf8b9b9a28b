import importlib.util
import json
import unittest

from goldens.store.paths import file_stem
from suite.unit.support.projects import ProjectTest, case_source


@unittest.skipUnless(importlib.util.find_spec("safetensors"), "needs: pip install safetensors")
class Exporting(ProjectTest):
    def test_it_writes_the_program_and_the_kept_weights(self):
        from safetensors.torch import load_file

        body = """
        def setUp(self): self.value = 0.25
        def model(self):
            net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.Dropout())
            torch.nn.init.constant_(net[0].weight, self.value)
            return net
        """
        self.write(case_source(body=body, options="name='a/b', weights='keep', train=True"))
        self.assertIn("eval mode", self.goldens("export", "a/b", "--target", "json", "--out", "out/deep").out)
        stem = self.folder / "out/deep" / file_stem("a/b")
        self.assertEqual(json.loads(stem.with_suffix(".json").read_text())["outputs"][0]["shape"], [4, 3])
        self.assertEqual(load_file(stem.with_suffix(".safetensors"))["0.weight"].unique().tolist(), [0.25])

    def test_it_takes_one_case_and_warns_of_seeded_weights(self):
        self.write(case_source(options="variants={'a': 1, 'b': 2}"))
        self.assertIn("matches Net.a, Net.b", self.goldens("export", "Net", "--target", "clang", status=2).err)
        self.assertIn("seeded", self.goldens("export", "Net.a", "--target", "clang").out)
        self.assertIn("void net(", (self.folder / f"{file_stem('Net.a')}.c").read_text())

    def test_a_refusal_writes_nothing(self):
        self.write(case_source(body="def model(self): return lambda x: x.sort().values"))
        self.assertIn("aten.sort", self.goldens("export", "Net", "--target", "webgpu", "--out", "out", status=2).err)
        self.assertIn("invalid choice", self.goldens("export", "Net", "--target", "rust", status=2).err)
        self.assertFalse((self.folder / "out").exists())
