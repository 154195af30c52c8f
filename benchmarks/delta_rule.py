"""Time the gated delta rule, forward and backward, alone or beside fla-core's forward.

`--grid kda`, `--grid drafts` and `--grid linear-host` time KDA, speculative steps and the host.
"""

import sys

from harness.commands import time_grid, timing_parser
from harness.grids import DELTA_RULE, DELTA_RULE_CHECK

if __name__ == "__main__":
    parser = timing_parser(__doc__, "delta-rule")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fla", action="store_true", help="also time and compare fla-core's forward")
    add("--fla-check", action="store_true", help="only compare with fla-core, on one small shape")
    add("--cpu", action="store_true", dest="smoke", help="the same as --smoke")
    parser.set_defaults(timeout=300)  # fla-core tunes its kernels on first use
    options, cases = parser.parse_args(), []
    if options.fla or options.fla_check:
        options.contenders = [*(options.contenders or ["fa"]), "fla"]
        cases = (
            [case._replace(final_state=True) for case in DELTA_RULE]
            if options.grid == "delta-rule"
            else []
        )
    if options.fla_check:
        options.rounds, cases = 0, [DELTA_RULE_CHECK]
    sys.exit(time_grid(options, cases))
