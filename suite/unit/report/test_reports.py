import json
import math
import unittest
from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser

import torch
from torch import nn

from goldens.audit.auditor import audit
from goldens.audit.report import describe_audit
from goldens.diff.difference import difference
from goldens.diff.listing import describe_golden
from goldens.diff.report import describe_difference
from goldens.judge.blame import Layer
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.judge.compare import Finding
from goldens.judge.outcome import Outcome
from goldens.report.data import as_json
from goldens.report.html import render_html
from goldens.report.text import describe
from goldens.spec.events import Call, Event
from goldens.spec.keys import Key
from suite.unit.support.cases import golden_of
from suite.unit.support.folders import small_case, small_net
from suite.unit.support.review import FP32, FP64, checked, small_golden, with_bound


class Page(HTMLParser):
    def __init__(self, checks):
        super().__init__()
        self.elements, self.texts, self.source = [], [], render_html(checks)
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def outcome(verdict, **fields):
    return Outcome("Net", FP32, verdict, "2.6.0", "2.13.0", **fields)


def strict(text):
    return json.loads(text, parse_constant=lambda word: 1 / 0)


class Json(unittest.TestCase):
    def test_a_failure_has_its_tensors_and_layers(self):
        check = checked(small_case(lambda: small_net(eps=0.01)), small_golden())
        data = strict(as_json([check, Checked("Small", "cuda fp32", SKIPPED, "no device")]))
        self.assertEqual(data["counts"], {"passed": 0, "failed": 1, "error": 0, "skipped": 1})
        failed, skipped = data["checks"]
        self.assertEqual((failed["case"], failed["lane"], skipped["result"]), ("Small", "cpu fp32", None))
        result = failed["result"]
        self.assertEqual((result["verdict"], result["culprit"]), ("math", "1"))
        self.assertGreater(result["tensors"][0]["error"], result["tensors"][0]["allowed"])
        first = next(layer for layer in result["layers"] if not layer["ok"])
        self.assertEqual((first["module"], first["phase"]), ("1", "output"))

    def test_infinities_are_null(self):
        findings = [Finding(Key.parse("output"), math.inf, 1.0, "3 NaN"), Finding(Key.parse("grad w"), 2.0, math.inf)]
        checks = [Checked("Net", "cpu fp32", FAILED, "", outcome("precision", findings=findings))]
        rows = strict(as_json(checks))["checks"][0]["result"]["tensors"]
        self.assertEqual([(r["ok"], r["error"], r["allowed"]) for r in rows], [(False, None, 1.0), (True, 2.0, None)])
        self.assertIn("output: ∞", Page(checks).texts)


class Html(unittest.TestCase):
    def test_every_cell_leads_to_its_result_and_nothing_is_fetched(self):
        broken = small_case(lambda: small_net(eps=0.01), name="Broken")
        page = Page(
            [
                *(checked(case, small_golden(), lane) for case in (small_case(), broken) for lane in (FP64, FP32)),
                Checked("Small", "cpu fp32 step time", PASSED, "0.5x"),
                Checked("Small", "cuda fp32", SKIPPED, "no device"),
                Checked("New", "cpu fp32", ERROR, "no golden"),
            ]
        )
        self.assertEqual(len(page.values("href")), 7)
        self.assertEqual(set(page.values("href")), {f"#{anchor}" for anchor in page.values("id")})
        self.assertNotRegex(page.source, r"src=|url\(|@import|https?:")
        self.assertEqual(page.texts.count("math"), 2)
        self.assertEqual(page.texts.count("culprit: module 1"), 1)  # Both lanes rest on the same fp64 run.
        self.assertEqual([tag for tag, _ in page.elements].count("svg"), 3)
        self.assertIn("goldens: 3 passed, 2 failed, 1 could not run, 1 skipped", page.texts)

    def test_the_culprit_of_a_weight_gradient_is_marked(self):
        def model():
            net = small_net()
            net[3].weight.register_hook(lambda gradient: gradient * 2)
            return net

        page = Page([checked(small_case(model), small_golden())])
        self.assertIn("culprit: module 3", page.texts)
        self.assertEqual(page.values("class").count("over"), 1)

    def test_a_failure_shows_its_line_and_operation_if_it_has_them(self):
        def page(*results):
            return Page([Checked("Net", f"cpu fp{32 << n}", FAILED, "", result) for n, result in enumerate(results)])

        located = outcome("math", location="<b>/net\n.py:12", operation="aten.add")
        self.assertLessEqual({"Location: ", r"<b>/net\n.py:12", "Operation: ", "aten.add"}, set(page(located).texts))
        texts = page(outcome("math")).texts
        self.assertEqual({"Location: ", "Operation: ", "Numbers: "}.intersection(texts), {"Numbers: "})
        self.assertLessEqual({"aten.add", "aten.mul"}, set(page(located, replace(located, operation="aten.mul")).texts))

    def test_one_bad_layer_in_thousands_is_drawn(self):
        layers = [
            Layer(Event(Call(f"m{n}", 0, ""), "output", ""), Finding("", 50.0 if n in (1234, 4001) else 0.1, 1.0))
            for n in range(5000)
        ]
        page = Page([Checked("Net", "cpu fp32", FAILED, "", outcome("math", culprit="m1234", layers=layers))])
        self.assertLessEqual({"culprit: m1234", "m1234 output: 50×", "m4001 output: 50×"}, set(page.texts))
        self.assertLess(len(page.source), 30_000)

    def test_a_large_suite_gives_a_small_page(self):
        result = outcome("ok", findings=[Finding(Key.parse(f"grad {n}.weight"), n / 2000, 1.0) for n in range(500)])
        checks = [Checked(f"Net{n // 8}", f"lane {n % 8}", PASSED, "ok", result) for n in range(240)]
        self.assertLess(len(render_html(checks)), 300_000)

    def test_nothing_checked(self):
        self.assertIn("goldens: nothing was checked", Page([]).texts)


class Names(unittest.TestCase):
    def reports(self, name):
        """Every report about a case and a module of that name: the texts, the page and the JSON."""

        def case(eps):
            def model():
                return nn.Sequential(OrderedDict([("first", nn.Linear(8, 8)), (name, nn.LayerNorm(8, eps=eps))]))

            return small_case(model, name=name, dtypes=[torch.float32])

        golden = golden_of(case(1e-5))
        looser = with_bound(golden, "fp32", f"grad {name}.weight", 2)
        passed, failed = checked(case(1e-5), golden), checked(case(0.1), golden)
        found = audit(case(1e-5), golden, [FP32])
        texts = [
            passed.message,
            failed.message,
            describe_golden(golden),
            "\n".join(describe_difference(difference(golden, looser))),
            describe_audit(replace(found, unreached={name: "dead"})),
        ]
        checks = [passed, replace(failed, label=name), *(Checked(name, s, s, name) for s in (SKIPPED, ERROR))]
        return texts, Page(checks), strict(as_json(checks))

    def test_a_name_stays_text_in_every_report(self):
        plain, plain_page, _ = self.reports("plain")
        for name in ("<script>", "a/b", "слой_层_می\u200cشود", "\"'></title></svg>&amp;"):
            with self.subTest(name):
                texts, page, data = self.reports(name)
                self.assertEqual([text.count(name) for text in texts[:1] + texts[2:]], self.counts(plain))
                self.assertIn(f"{name} [cpu fp32]: the math changed in {name}\n", texts[1])
                self.assertEqual([tag for tag, _ in page.elements], [tag for tag, _ in plain_page.elements])
                self.assertLessEqual({name, f"culprit: {name}"}, set(page.texts))
                self.assertEqual([data["checks"][1]["case"], data["checks"][1]["result"]["culprit"]], [name, name])

    def counts(self, plain):
        counts = [text.count("plain") for text in plain[:1] + plain[2:]]
        self.assertTrue(all(counts))
        return counts

    def test_a_name_cannot_break_a_line_or_drive_the_terminal(self):
        texts, page, data = self.reports("a\nb\x1b[2J")
        for text in (*texts, page.source):
            self.assertIn(r"a\nb\x1b[2J", text)
            self.assertNotIn("\x1b", text)
        self.assertNotIn("a\nb", "".join(texts))
        self.assertEqual(data["checks"][0]["case"], "a\nb\x1b[2J")


class Length(unittest.TestCase):
    def test_a_failure_has_at_most_25_lines_and_ends_with_the_next_step(self):
        findings = [Finding(Key.parse(f"grad layer\n{n}"), 2.0, 1.0) for n in range(1000)]
        for verdict in ("math", "precision", "changed", "structure", "setup"):
            for count in range(0, 40, 3):
                words = ["two\nlines"] * count
                lines = describe(outcome(verdict, findings=findings, changes=words, notes=words)).splitlines()
                self.assertLessEqual(len(lines), 25)
                self.assertIn("goldens record", lines[-1])
