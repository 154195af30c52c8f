"""GPU code that the kernel packages share. Each of their wheels holds a copy, as `_toolkit`.

So it imports its own modules by relative paths, and of core only `fa_core.backend`.
"""

from importlib import metadata

import fa_core.backend

API_VERSION = 6  # of `fa_core.backend`: the one that this code is written for


def _require_core() -> None:
    """Before anything is imported from a core that may lack it."""
    newest = getattr(fa_core.backend, "API_VERSION", 0)  # fa-core 0.2 has neither
    if getattr(fa_core.backend, "OLDEST_API_VERSION", 0) <= API_VERSION <= newest:
        return
    package = __name__.partition(".")[0].replace("_", "-")
    raise ImportError(
        f"{package} {metadata.version(package)} needs version {API_VERSION} of fa_core.backend, "
        f"but fa-core {fa_core.__version__} has version {newest}. Install a newer "
        f"{'fa-core' if newest < API_VERSION else package}: run "
        f"`pip install ./packages/fa-core ./packages/{package}` in a checkout of fa"
    )


_require_core()
