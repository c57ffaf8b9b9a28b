"""`goldens export`: write a case's model as a program and its weights."""

import argparse
from dataclasses import replace
from pathlib import Path

from goldens.cli.one_case import absolute_path, for_one_case
from goldens.export.api import write_program
from goldens.export.targets import TARGETS
from goldens.harness.cases.declared import Declared
from goldens.harness.declared_verbs import short_path
from goldens.run.executors.deployed import FlatModel
from goldens.run.subject.builder import Subject, with_subject
from goldens.spec.lanes import FP32, Lane
from goldens.store.paths import file_stem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="the name of one case")
    parser.add_argument("--target", required=True, choices=list(TARGETS), help="the kind of program")
    parser.add_argument("--out", type=absolute_path, default=".", metavar="DIR", help="where to write (default: here)")


def run(options: argparse.Namespace) -> int:
    print("\n".join(for_one_case(options, _export, "exported")))
    return 0


def _export(options: argparse.Namespace, declared: Declared) -> list[str]:
    seeded: list[str] = []

    def write(subject: Subject) -> list[Path]:
        seeded.extend(subject.seeded)
        model = FlatModel(subject)
        return write_program(model, model.example_inputs, options.target, options.out, file_stem(subject.case.name))

    files = with_subject(replace(declared.case, train=False), Lane("cpu", FP32), write)
    lines = [f"wrote {short_path(file)}" for file in files]
    if declared.case.train:
        lines.append("The case trains, but the program is its forward pass in eval mode.")
    if seeded:
        lines.append(
            f"{seeded[0]} and any other weight that model() did not load hold seeded test values. "
            'To export those that model() builds, set weights="keep".'
        )
    return lines
