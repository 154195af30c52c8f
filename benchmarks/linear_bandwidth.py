"""How near the conv, the norm and the decode steps come to a plain copy of as many bytes."""

import sys

from harness.commands import time_grid, timing_parser

if __name__ == "__main__":
    sys.exit(time_grid(timing_parser(__doc__, "bandwidth").parse_args()))
