"""The child process of a `KernelFamily`: `python -m fa_core.backend.selftest CASES DEVICE`."""

import pkgutil
import sys

from fa_core.backend.selftest.judging import run_cases

if __name__ == "__main__":
    cases, device = sys.argv[1:]
    sys.exit(run_cases(pkgutil.resolve_name(cases), lambda case: [case.check(device)], device))
