import dataclasses
import tempfile
import unittest
from pathlib import Path

from goldens.models import GPTConfig
from goldens.models.flat_yaml import MAX_CHARACTERS

CONFIGS = Path(__file__).resolve().parents[3] / "data" / "configs"
TEXT = """\
vocab_size: 1000
seq_len: 8
d_model: 12
d_ffn: 20
d_qkv: 4
n_heads: 2
n_layers: 3
attn_dropout: 0.1
dropout: 0.1
tie_weights: true
"""
EXPECTED = GPTConfig(1000, 8, 12, 20, 4, 2, 3, 0.1, 0.1, True)


def with_value(key, value):
    return "".join(f"{key}: {value}\n" if line.startswith(key) else line for line in TEXT.splitlines(True))


class ConfigTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name) / "my config.yaml"

    def read(self, content):
        self.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return GPTConfig.from_yaml(str(self.path))

    def assert_refused(self, content, *words):
        with self.assertRaises(ValueError) as caught:
            self.read(content)
        for word in (str(self.path), *words):
            self.assertIn(word, str(caught.exception))
        self.assertLess(len(str(caught.exception)) - len(str(self.path)), 300)

    def test_medium_config(self):
        config = GPTConfig.from_yaml(CONFIGS / "medium.yaml")
        self.assertEqual(dataclasses.astuple(config), (32768, 512, 1024, 4096, 64, 16, 26, 0, 0, False))

    def test_yaml_as_people_type_it(self):
        variants = {
            "plain": TEXT,
            "byte-order mark": TEXT.encode("utf-8-sig"),
            "UTF-16 with CRLF": TEXT.replace("\n", "\r\n").encode("utf-16"),
            "UTF-32": TEXT.encode("utf-32"),
            "CRLF": TEXT.replace("\n", "\r\n"),
            "exponent": TEXT.replace("0.1", "1e-1"),
            "bare point": TEXT.replace("0.1", ".1"),
            "underscore": TEXT.replace("1000", "1_000"),
            "yes": TEXT.replace("true", "Yes"),
            "tabs": TEXT.replace(": ", ":\t"),
            "no-break spaces": TEXT.replace(": ", ":\xa0"),
            "comments": TEXT.replace("\n", "  # größe\n\n"),
            "document marks": f"---\n{TEXT}---\n",
            "flow style": "{" + ", ".join(TEXT.splitlines()) + "}",
            "alias": TEXT.replace("attn_dropout: ", "attn_dropout: &p ").replace("\ndropout: 0.1", "\ndropout: *p"),
            "tag": with_value("dropout", "!!float 1e-1"),
        }
        for name, content in variants.items():
            with self.subTest(name):
                self.assertEqual(self.read(content), EXPECTED)

    def test_false_is_false(self):
        for word in ("false", "False", "no", "OFF"):
            self.assertIs(self.read(with_value("tie_weights", word)).tie_weights, False)

    def test_unknown_missing_and_repeated_keys(self):
        self.assert_refused(TEXT.replace("n_heads", "n_head"), "line 6", "'n_head'", "Did you mean n_heads?")
        self.assert_refused(TEXT + "lr: 3\n", "unknown key 'lr'")
        self.assert_refused(TEXT.replace("d_ffn: 20\n", ""), "missing d_ffn")
        self.assert_refused(TEXT + "seq_len: 8\n", "line 11", "seq_len is repeated", "line 2")

    def test_bad_values_name_their_key(self):
        bad = {
            "d_model": ("12.5", "true", "'12'", "010", "1,024", "1:30", "0", "-4", "", "[12]", "*nowhere", "9" * 5000),
            "dropout": ("high", "0,1", "10%", ".nan", "1e999", "1.5", "-0.1", "!!str 0.1", "!!python/name:len x"),
            "tie_weights": ("1", "'false'", "null", "yeſ", "{a: b}"),
        }
        for key, values in bad.items():
            for value in values:
                with self.subTest(key=key, value=value[:20]):
                    self.assert_refused(with_value(key, value), key)

    def test_files_that_are_no_config(self):
        cases = [
            ("", "is empty"),
            ("# later\n", "is empty"),
            (b"seq_len: \xff\n", "cannot decode"),
            ("- 1\n- 2\n", "key: value"),
            (TEXT.replace(": ", ":"), "space after each colon"),
            (TEXT.replace("d_ffn: ", "d_ffn "), "line 4"),
            (f"{TEXT}---\n{TEXT}", "second YAML document"),
            (TEXT.replace("dropout: ", "dropout: &p "), "duplicate anchor 'p'"),
            (with_value("d_model", "&w 12").replace("d_ffn", "&w d_ffn"), "duplicate anchor 'w'"),
            (TEXT + "\x1b", "line 11"),
            (with_value("d_ffn", r'"\UFFFFFFFF"'), "not valid YAML"),
        ]
        for content, words in cases:
            with self.subTest(words):
                self.assert_refused(content, words)

    def test_size_limit(self):
        self.assertEqual(self.read(TEXT.ljust(MAX_CHARACTERS, "#")), EXPECTED)
        self.assert_refused(TEXT.ljust(MAX_CHARACTERS + 1, "#"), "65,536 characters")

    def test_deep_nesting_and_alias_bombs_are_never_built(self):
        self.assert_refused(with_value("d_model", "[" * 30_000), "deeply nested")
        self.assert_refused(with_value("d_model", "[" * 50 + "]" * 50), "d_model", "a list")
        self.assert_refused("&all\n" + with_value("d_model", "*all"), "d_model", "a mapping")
        self.assert_refused("? [a]\n: 1\n", "plain name")
        self.assert_refused("? " * 30_000, "deeply nested")
        levels = ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(60))
        self.assert_refused(with_value("d_model", f"[&a0 x, {levels}]"), "d_model", "a list")

    def test_constructor_checks_too(self):
        for key, value in (("n_heads", 2.0), ("n_heads", True), ("dropout", "0.1"), ("tie_weights", "false")):
            with self.subTest(key), self.assertRaisesRegex(TypeError, key):
                dataclasses.replace(EXPECTED, **{key: value})
