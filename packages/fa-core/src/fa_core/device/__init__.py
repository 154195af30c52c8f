"""CuTe DSL code that kernel packages share. Nothing here branches on the architecture.

Objects are frozen dataclasses and keep what changes in register tensors. The DSL carries plain
attributes through a run-time loop only where it sees them assigned, so a helper that assigned one
would silently lose the update.
"""
