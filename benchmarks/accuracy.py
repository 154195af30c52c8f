"""Each library's error against float64, in thousandths of the result's norm.

A dash marks a result that is exactly 0. "not v" is the share of outputs that differ from v, in the
cases whose v is one number.

In the FP8 cases, "out" is the error against float64 on the original 16-bit inputs. Of its parts,
"inputs" is float64's own error once the inputs are quantised, and "kernel" is the error against
float64 on the dequantised inputs.
"""

import sys

from harness.commands import common_parser, print_errors
from harness.grids import ACCURACY, FP8_ACCURACY

if __name__ == "__main__":
    parser = common_parser(__doc__)
    parser.set_defaults(contenders=["fa", "fa4", "cudnn", "fa2"], timeout=120)
    sys.exit(print_errors(parser.parse_args(), ACCURACY + FP8_ACCURACY))
