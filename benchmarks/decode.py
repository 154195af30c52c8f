"""Decoding speed beside cuDNN and a plain copy, in TB/s of keys and values read."""

import sys

from harness.commands import time_grid, timing_parser

if __name__ == "__main__":
    sys.exit(time_grid(timing_parser(__doc__, "decode").parse_args()))
