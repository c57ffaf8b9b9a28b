"""The `goldens` command. It exits 0 when all is well, 1 when a check failed, and 2 when it could not run."""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack

from goldens import __version__
from goldens.base.errors import GoldenError
from goldens.base.wording import printable_lines
from goldens.cli import reports
from goldens.cli.workers import head_start, signals

# Each module has add_arguments(parser) and run(options) -> exit status. Only the one that is asked for is imported.
COMMANDS = {
    "check": ("goldens.cli.commands.check", "compare cases with their goldens"),
    "record": ("goldens.cli.commands.record", "record the goldens that are missing or out of date"),
    "show": ("goldens.cli.commands.show", "print a golden"),
    "diff": ("goldens.cli.commands.diff", "compare two goldens, or the work tree with a git revision"),
    "prune": ("goldens.cli.commands.prune", "list the goldens that no case owns"),
    "audit": ("goldens.cli.commands.audit", "plant faults to see what a golden can catch"),
    "bench": ("goldens.cli.commands.bench", "time the work tree against a git revision"),
    "export": ("goldens.cli.commands.export", "write a case's model as JSON, C or WebGPU"),
    "dump": ("goldens.cli.commands.dump", "write a case's weights and inputs, for a port to run on"),
    "compare": ("goldens.cli.commands.compare", "find the first wrong tensor of a port"),
    "qualify": ("goldens.cli.commands.qualify", "test goldens itself on a device, to learn whether to trust it there"),
}
_WITH_WORKERS = ("check", "record", "prune", "audit")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    with signals.handling_signals(restore=argv is not None), ExitStack() as stack:
        try:
            if arguments[:1] in (["check"], ["compare"]):
                reports.discard_early(arguments[1:])
            if argv is None and arguments and arguments[0] in _WITH_WORKERS:
                module = COMMANDS[arguments[0]][0]
                stack.enter_context(head_start.spare_process(module))
                head_start.import_for_good(module)
            options = _parse(arguments)
            with signals.responding(signals.OnSignal.RAISE):
                status = options.run(options)
        except KeyboardInterrupt:
            status = None
        except GoldenError as error:
            print(f"goldens: {printable_lines(str(error))}", file=sys.stderr)
            status = 2
        except BrokenPipeError:  # The reader left, as `head` does. Python would complain again on flushing at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = 2
        except Exception:  # Python's own status would be 1, which means that a check failed.
            traceback.print_exc()
            status = 2
        if status is None or signals.received():
            line, status = signals.farewell()
            print(line, file=sys.stderr)
        return status


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="goldens", description="Golden-output regression tests for PyTorch.")
    parser.add_argument("--version", action="version", version=f"goldens {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        if arguments[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A case's name may be in an alphabet that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    return options


if __name__ == "__main__":
    sys.exit(main())
