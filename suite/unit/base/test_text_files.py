import codecs
import random
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from goldens.base.text_files import iter_text, read_text

ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


class ReadText(unittest.TestCase):
    def write(self, data):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        path = Path(folder.name, "notes.txt")
        path.write_bytes(data)
        return path

    def test_every_encoding_and_line_end_gives_the_same_text_wherever_chunks_end(self):
        text = "".join(random.Random(0).choices("ab é\n\n猫🙂", k=9000))
        for encoding, mark in ENCODINGS.items():
            for line_end in ("\n", "\r\n", "\r"):
                path = self.write(mark + text.replace("\n", line_end).encode(encoding))
                for chunk in (5, 1 << 16):
                    with (
                        self.subTest(encoding=encoding, line_end=line_end, chunk=chunk),
                        mock.patch("goldens.base.text_files._LONGEST_PIECE", chunk),
                    ):
                        self.assertEqual(read_text(path), text)

    def test_empty_files(self):
        for data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE):
            self.assertEqual(read_text(self.write(data)), "")

    def test_undecodable_bytes_name_the_file_and_line(self):
        path = self.write(b"fine\r\n" * 20_000 + "café au lait".encode("cp1252"))
        with self.assertRaisesRegex(ValueError, r"notes\.txt, line 20001: .*\[e9\].*UTF-8"):
            read_text(path)

    def test_a_file_cut_inside_a_character_is_refused(self):
        for data in ("a猫".encode()[:-1], "abc".encode("utf-16")[:-1]):
            with self.assertRaisesRegex(ValueError, r"notes\.txt, line 1"):
                read_text(self.write(data))

    def test_the_line_of_a_fault_is_right_wherever_it_is(self):
        draw = random.Random(0)
        for _ in range(20):
            before = "".join(draw.choices("ab猫\n", k=draw.randrange(1, 30_000)))
            for data in (before.encode("utf-8-sig") + b"\xff", before.encode("utf-16") + b"\xdc\xdc"):
                with self.assertRaisesRegex(ValueError, f"line {before.count(chr(10)) + 1}:"):
                    read_text(self.write(data))

    def test_unmarked_utf16_that_starts_in_ascii_is_read(self):
        for encoding in ("utf-16-le", "utf-16-be"):
            self.assertEqual(read_text(self.write("plain 猫".encode(encoding))), "plain 猫")

    def test_limit_counts_characters(self):
        path = self.write(b"x" * 100_000)
        self.assertEqual(len(read_text(path, limit=100_000)), 100_000)
        with self.assertRaisesRegex(ValueError, r"notes\.txt is longer than 99,999 characters"):
            read_text(path, limit=99_999)

    def test_pieces_are_bounded(self):
        self.assertLess(max(map(len, iter_text(self.write(b"x" * 1_000_000)))), 100_000)
