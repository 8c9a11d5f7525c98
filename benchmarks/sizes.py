"""Programs for one shape, beside those that serve many: the time of each on the same call.

python benchmarks/sizes.py [workloads|programs|dense] [name ...] [--device cuda]

The second takes every axis of at least 16 elements to be one that changes.
"""

import argparse
import copy
import statistics
import time

import dense_loops
import loop_programs
import numpy as np
from workloads import WORKLOADS, Data

import fusee
from fusee.programs.attempts import History

SHORTEST_CHANGING = 16


class Changing(History):
    def is_steady_size(self, place, size):
        return size < SHORTEST_CHANGING


def suites(scale):
    def loops(programs):
        return {name: lambda make=make: make(np.random.default_rng(0), 10 * scale) for name, make in programs.items()}

    workloads = {name: lambda make=make: make(np, Data(), scale) for name, make in WORKLOADS.items()}
    return {"workloads": workloads, "programs": loops(loop_programs.PROGRAMS), "dense": loops(dense_loops.PROGRAMS)}


def seconds(function, args, device):
    args = [x.copy() if isinstance(x, fusee.Array) else copy.deepcopy(x) for x in args]
    if device:
        fusee.synchronize()
    start = time.perf_counter()
    function(*args)
    if device:
        fusee.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("suite", choices=suites(1))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device")
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()
    suite, ratios = suites(options.scale)[options.suite], []
    print("| Program | Exact, ms | General, ms | Ratio | First calls, s |\n|---|--:|--:|--:|--:|")
    for name in options.names or suite:
        function, args = suite[name]()
        if options.device:
            args = [fusee.device_put(x, options.device) if isinstance(x, np.ndarray) else x for x in args]
        pair = fusee.jit(function), fusee.jit(function)
        pair[1]._history = Changing()
        firsts = [seconds(each, args, options.device) for each in pair]
        rounds = [[seconds(each, args, options.device) for each in pair] for _ in range(15)]
        exact, general = map(min, zip(*rounds))
        ratios.append(general / exact)
        first_calls = ", ".join(f"{each:.2f}" for each in firsts)
        print(f"| {name} | {1e3 * exact:.3f} | {1e3 * general:.3f} | {ratios[-1]:.2f} | {first_calls} |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
