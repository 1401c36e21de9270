"""`python -m compat`: show what this torch gives a backend, and try each of compat's features."""

from __future__ import annotations

import argparse
import sys
import warnings

from .errors import CompatError


def main() -> int:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "run":  # The script is the first to import torch.
            from ._commands.run import prepare

            program = prepare(
                arguments.redirect, dict(arguments.name), arguments.program, arguments.m
            )
        else:
            with warnings.catch_warnings():
                # torch warns if NumPy is missing, and these commands do not need NumPy.
                warnings.filterwarnings("ignore", "Failed to initialize NumPy")
                from ._commands import check, self_check
            if arguments.command == "check":
                return check.check(arguments.packages, dict(arguments.name))
            return self_check.check_features()
    except CompatError as error:
        print(f"python -m compat: {error}", file=sys.stderr)
        return 2
    program()
    return 0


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
    run.add_argument("-m", action="store_true", help="run a module, as python -m does")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, and its arguments")
    check = commands.add_parser("check", help="list what a package uses and this torch lacks")
    check.add_argument("packages", nargs="+", metavar="PACKAGE", help="or a folder, or a file")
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
