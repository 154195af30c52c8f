"""`python -m fa_core`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from fa_core.cli import info, precompile


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fa_core")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help=info.__doc__, description=info.__doc__)
    precompile.add_arguments(
        commands.add_parser("precompile", help=precompile.__doc__, description=precompile.__doc__)
    )
    options = parser.parse_args(argv)
    return info.run() if options.command == "info" else precompile.run(options)
