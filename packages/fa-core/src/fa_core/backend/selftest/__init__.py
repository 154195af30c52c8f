"""Suites of the self-test for a package that is no attention backend.

The submodules are private. The dispatcher's own gate is made of them too.
"""

from fa_core.backend.selftest.comparison import Comparison
from fa_core.backend.selftest.family import KernelFamily

__all__ = ["Comparison", "KernelFamily"]
