"""`python -m compat`: show what this torch gives a backend, and try each of compat's features."""

from __future__ import annotations

import argparse
import sys
import warnings

from ._commands import loading
from .errors import CompatError


def main() -> int:
    """Run the command that the command line names, and return the exit status."""
    arguments = _parser().parse_args()
    if arguments.command == "run":  # The program is the first to import torch.
        words = [word for word in arguments.program if word != "--"]
        folder = loading.folder_of_program("-m" if arguments.m or not words else words[0])
        return int(loading.run_module(folder).run(arguments))
    with warnings.catch_warnings():
        # torch warns if NumPy is missing, and these commands do not need NumPy.
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        from ._commands import check, diagnose, self_check
    try:
        if arguments.command == "check":
            return check.check(arguments.packages, dict(arguments.name))
        if arguments.command == "diagnose":
            return diagnose.print_diagnosis(arguments.backend)
        return self_check.check_features()
    except CompatError as error:
        print(f"python -m compat: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m compat", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser("run", help="run a program with packages redirected")
    run.add_argument(
        "--redirect",
        action="append",
        required=True,
        metavar="PACKAGE",
        help="a package to redirect, by the name that you import. Repeat it for several",
    )
    run.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of wrap for the packages' backends, such as reads_graph=True",
    )
    run.add_argument("--report", action="store_true", help="print compat.stats() at exit")
    run.add_argument("-m", action="store_true", help="run a module, as python -m does")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, and its arguments")
    check = commands.add_parser("check", help="list what a package uses and this torch lacks")
    check.add_argument("packages", nargs="+", metavar="PACKAGE", help="or a folder, or a file")
    diagnose = commands.add_parser("diagnose", help="find out by trial what a backend needs")
    diagnose.add_argument("backend", metavar="BACKEND", help="a registered name, or MODULE:NAME")
    for command in (run, check):
        command.add_argument(
            "--name",
            action="append",
            default=[],
            type=lambda row: row.partition("=")[::2],
            metavar="OLD=NEW",
            help="a row of your own: a dotted name in torch, and that of its replacement",
        )
    return parser


if __name__ == "__main__":
    sys.exit(main())
