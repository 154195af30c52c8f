"""The delta rule's error against float64, in thousandths of the result's norm.

Repeated keys are its worst case: a chunk's sums then cancel, and their roundings do not.
"""

import sys

from harness.commands import common_parser, print_errors
from harness.grids import DELTA_RULE_ACCURACY

if __name__ == "__main__":
    parser = common_parser(__doc__)
    parser.add_argument("--fla", action="store_true", help="also measure fla-core's forward")
    parser.set_defaults(timeout=300)  # fla-core tunes its kernels on first use
    options = parser.parse_args()
    sys.exit(print_errors(options, DELTA_RULE_ACCURACY, ["fa", "fla"] if options.fla else ["fa"]))
