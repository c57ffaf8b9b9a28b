"""`goldens compare`: find the first wrong tensor of a port."""

import argparse

from goldens.base.errors import GoldenError
from goldens.cli import arguments, reports
from goldens.cli.one_case import absolute_path, for_one_case
from goldens.foreign.api import compare
from goldens.foreign.report import as_json, render_html
from goldens.foreign.result import PortResult
from goldens.harness.cases.declared import Declared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="the name of one case")
    parser.add_argument(
        "tensors",
        type=absolute_path,
        metavar="FILE",
        help="what the port saved: .safetensors, .npz or a folder of .npy",
    )
    parser.add_argument(
        "--dtype", type=arguments.precision, help="what the port computes in (default: what its tensors are stored in)"
    )
    reports.add_arguments(parser, junit=False)


def run(options: argparse.Namespace) -> int:
    files = reports.files_of(options)
    if options.tensors in map(absolute_path, files.values()):
        raise GoldenError("A report would replace the port's tensors. Give it a file of its own.")
    reports.prepare(files, [options.case])
    result = for_one_case(options, _compare, "compared")
    reports.print_beside(files, result)
    reports.write(files, {"json": as_json, "html": render_html}, result)
    return int(not result.ok)


def _compare(options: argparse.Namespace, declared: Declared) -> PortResult:
    return compare(declared.case, options.tensors, options.dtype.dtype if options.dtype else None)
