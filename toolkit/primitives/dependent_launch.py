"""Programmatic dependent launches, in which a kernel starts while the one before still runs."""

from cutlass import cute


def follow_previous_kernel(overlaps_launches: bool) -> None:
    """Wait for its results, and let the next kernel get as far as this."""
    if overlaps_launches:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
