"""The host's time for a small eager call without gradients, in turns with PyTorch's SDPA."""

import sys

from harness.commands import time_grid, timing_parser

if __name__ == "__main__":
    parser = timing_parser(__doc__, "host")
    parser.set_defaults(rounds=25)
    sys.exit(time_grid(parser.parse_args()))
