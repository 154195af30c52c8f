"""Time fa in turns with its peers on a grid of cases, and compare results and peak memory.

The exit status is 1 if fa fails in a case or if two contenders disagree.
"""

import sys

from harness.commands import time_grid, timing_parser

if __name__ == "__main__":
    sys.exit(time_grid(timing_parser(__doc__, "training").parse_args()))
