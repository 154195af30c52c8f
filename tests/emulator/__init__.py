"""Runs the kernels' PTX on the CPU. docs/emulator.md says what that shows, and what it cannot."""
