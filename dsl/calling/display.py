"""A plan as a notebook shows it."""

import contextlib
import subprocess


def notebook_bundle(graphviz: str, text: str) -> dict[str, str]:
    """A drawing where Graphviz is installed, and the text in any case."""
    bundle = {"text/plain": text}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        drawn = subprocess.run(["dot", "-Tsvg"], input=graphviz.encode(), capture_output=True, check=True, timeout=20)
        bundle["image/svg+xml"] = drawn.stdout.decode()
    return bundle
