"""`goldens dump`: write a case's weights and inputs, for a port to run on."""

import argparse

from goldens.base.wording import counted
from goldens.cli.one_case import absolute_path, for_one_case
from goldens.foreign.api import dump
from goldens.foreign.files import check_writable
from goldens.harness.cases.declared import Declared
from goldens.harness.declared_verbs import short_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="the name of one case")
    parser.add_argument(
        "-o", "--out", required=True, type=absolute_path, metavar="FILE", help="a .safetensors or .npz file to write"
    )
    parser.add_argument("--upstream", action="store_true", help="add the gradients that the backward pass starts from")


def run(options: argparse.Namespace) -> int:
    check_writable(options.out)
    count = for_one_case(options, _dump, "dumped")
    print(f"wrote {counted(count, 'array')} to {short_path(options.out)}")
    return 0


def _dump(options: argparse.Namespace, declared: Declared) -> int:
    return len(dump(declared.case, options.out, upstream=options.upstream))
