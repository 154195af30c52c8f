"""Time head dim 512, latent decoding and top-k attention: the grids wide, latent-decode and top-k.

`--grid` picks one of them. The exit status is 1 if fa fails in a case or if contenders disagree.
"""

import sys

from harness.commands import time_grid, timing_parser

if __name__ == "__main__":
    options, statuses = timing_parser(__doc__, "").parse_args(), []
    for grid in [options.grid] if options.grid else ["wide", "latent-decode", "top-k"]:
        options.grid = grid
        statuses.append(time_grid(options))
    sys.exit(max(statuses))
