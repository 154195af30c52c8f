"""The delta rule's error against float64, in thousandths of the result's norm.

Repeated keys are its worst case: a chunk's sums then cancel, and their roundings do not.
"""

import sys

from harness.commands import common_parser, print_errors
from harness.grids import DELTA_RULE_ACCURACY, KDA_ACCURACY

if __name__ == "__main__":
    parser = common_parser(__doc__)
    with_fla = {"action": "store_const", "dest": "contenders", "const": ["fa", "fla"]}
    parser.add_argument("--fla", **with_fla, help="also measure fla-core's forward")
    parser.add_argument("--kda", action="store_true", help="with a decay for each channel")
    parser.set_defaults(timeout=300)  # fla-core tunes its kernels on first use
    options = parser.parse_args()
    sys.exit(print_errors(options, KDA_ACCURACY if options.kda else DELTA_RULE_ACCURACY))
