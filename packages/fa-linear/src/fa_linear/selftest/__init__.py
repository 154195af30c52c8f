"""The families of kernels that the self-test judges, each with its suite in `cases`."""

from fa_core.backend.selftest import KernelFamily

__all__ = ["FAMILIES"]


def _run_on_hopper(name: str, cases: str) -> KernelFamily:
    """Its kernels have passed our tests on an H100, in the forms that other GPUs get too."""
    cases = f"fa_linear.selftest.cases:{cases}"
    return KernelFamily(name, cases, proven_on=((9, 0),), may_run_untested=True)


FAMILIES = {
    family.name: family
    for family in (
        _run_on_hopper("delta", "DELTA"),
        _run_on_hopper("wide-delta", "WIDE_DELTA"),  # dk above 128
        _run_on_hopper("steps", "STEPS"),
        _run_on_hopper("conv", "CONV"),
        _run_on_hopper("norm", "NORM"),
    )
}
