"""`python -m fa_core`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from fa_core.cli import info, precompile, selftest


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fa_core")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help=info.__doc__, description=info.__doc__)
    with_options = {"precompile": precompile, "selftest": selftest}
    for name, command in with_options.items():
        summary = command.__doc__
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(argv)
    return info.run() if options.command == "info" else with_options[options.command].run(options)
