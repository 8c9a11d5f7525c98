"""The GPU backend: Triton, compiled to cubins without torch."""
