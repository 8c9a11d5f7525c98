"""What the examples share: the command line, timing against plain NumPy, and showing a figure."""

import argparse
import time

import fusee


def picture_path(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("picture", nargs="?", help="save the figure as this PNG file instead of showing it")
    return parser.parse_args().picture


def timed(run, *args):
    start = time.perf_counter()
    result = run(*args)
    return result, time.perf_counter() - start


def compare(run, steps, plain_steps):
    """Times `run(steps)` compiled, and a shorter run in plain NumPy. Returns the compiled run's result."""
    _, first = timed(run, 1)
    result, compiled = timed(run, steps)
    with fusee.disable_jit():
        _, plain = timed(run, plain_steps)
    plain, compiled = plain / plain_steps, compiled / steps
    print(f"set-up, compilation and first step: {first:.2f} s")
    print(f"per step: NumPy {plain * 1e3:.3f} ms, fusee {compiled * 1e3:.3f} ms, speed-up {plain / compiled:.1f}x")
    return result


def show(figure, path):
    import matplotlib.pyplot as plt

    if path:
        figure.savefig(path, dpi=120)
    else:
        plt.show()
