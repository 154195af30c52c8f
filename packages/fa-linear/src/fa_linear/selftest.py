"""The families of kernels that the self-test judges, each with its suite in `selftest_cases`."""

from fa_core.backend.selftest import KernelFamily

__all__ = ["CONV_STEPS", "DELTA_STEPS", "FAMILIES", "KDA"]


def _run_on_hopper(name: str, cases: str, *, has_fallback: bool = False) -> KernelFamily:
    """Its kernels have passed our tests on an H100, in the forms that other GPUs get too."""
    cases = f"fa_linear.selftest_cases:{cases}"
    return KernelFamily(name, cases, proven_on=((9, 0),), may_run_untested=not has_fallback)


# Where the suite of one of these has not passed, the ops run the PyTorch reference.
KDA = _run_on_hopper("kda", "KDA", has_fallback=True)
DELTA_STEPS = _run_on_hopper("delta-steps", "DELTA_STEPS", has_fallback=True)
CONV_STEPS = _run_on_hopper("conv-steps", "CONV_STEPS", has_fallback=True)

FAMILIES = {
    family.name: family
    for family in (
        _run_on_hopper("delta", "DELTA"),
        _run_on_hopper("wide-delta", "WIDE_DELTA"),  # dk above 128
        _run_on_hopper("steps", "STEPS"),
        _run_on_hopper("conv", "CONV"),
        _run_on_hopper("norm", "NORM"),
        KDA,
        DELTA_STEPS,
        CONV_STEPS,
    )
}
